"""What save_tokenizer writes is loaded by transformers alone, and compared with the stored ids."""

import json

import msgspec
import pytest
from chat_reference import CHATML, STYLES, by_transformers, chat, shipped, tokenizer_for

import tokenloom as tl
from tokenloom.store.checksummed_json import seal
from tokenloom.store.manifest import read_manifest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")]

NEW = ["<|im_start|>", "<|im_end|>"]
PLAIN = {"messages": chat("u:Hi, 東京", "a:Hello", "u:And 12?", "a:Twelve")}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "add", "arguments": {"a": "é"}}}
TOOL = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
WITH_CALL = {
    "messages": chat("u:Add", {"role": "assistant", "content": None, "tool_calls": [CALL]}, "t:3", "a:Three"),
    "tools": [{"type": "function", "function": TOOL}],
}
OPEN_ENDED = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
OPEN_ENDED += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def recipe(tokenizer, record=PLAIN, add_tokens=(), **source):
    keys = {"tokenizer": tokenizer, "add_tokens": add_tokens, "seq_len": 2048, "batch_size": 1}
    return keys | {"sources": {"one": {"records": [record], **source}}}


def saved(keys, folder):
    from transformers import AutoTokenizer

    stops = tl.Loader(keys).save_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder), stops


def trained_ids(keys):
    return tl.prepare(keys)["one"]["train"][0].tolist()


@pytest.mark.parametrize("style", [*STYLES, "bytes"])
@pytest.mark.parametrize("record", [PLAIN, WITH_CALL], ids=["plain", "call"])
def test_the_builtin_template_replaces_the_tokenizers_own(style, record, tmp_path):
    keys = recipe("bytes", record, ["<|end|>"]) if style == "bytes" else recipe(tokenizer_for(style=style), record)
    keys["sources"]["one"]["template"] = "builtin"
    theirs, stops = saved(keys, tmp_path / "out")
    assert by_transformers(theirs, record)["input_ids"] == trained_ids(keys)
    assert stops == [theirs.eos_token_id] == [256 if style == "bytes" else tl.Loader(keys).eos_id]
    assert theirs("a")["input_ids"][0] == theirs.bos_token_id


@pytest.mark.parametrize(
    ("source", "stop"),
    [
        ({"template": CHATML}, "<|im_end|>"),
        ({"template": CHATML + "\n", "bos": True, "eos": True}, "<|im_end|>"),
        ({"template": CHATML, "system": 'It\'s "{{ SYSTEM }}" \\n\n%} é'}, "<|im_end|>"),
        ({"template": "{{ eos_token }}{{ who.name }}" + CHATML, "template_args": {"who": {"name": "X"}}}, "<|im_end|>"),
        ({"template": CHATML.replace("m.content", "m.content[0].text")}, "<|im_end|>"),
        ({"template": OPEN_ENDED}, "<|user|>"),
        ({"template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"}, "</s>"),
    ],
)
def test_what_the_recipe_adds_to_a_template_is_saved_in_it(source, stop, tmp_path):
    keys = recipe(tokenizer_for(None), add_tokens=[*NEW, "<|user|>", "<|assistant|>"], **source)
    theirs, stops = saved(keys, tmp_path / "out")
    ids = trained_ids(keys)
    assert by_transformers(theirs, PLAIN)["input_ids"] == ids
    prompt = by_transformers(theirs, {"messages": PLAIN["messages"][:3]}, add_generation_prompt=True)["input_ids"]
    assert prompt == ids[: len(prompt)]
    assert (theirs.eos_token, stops[0]) == (stop, theirs.eos_token_id)
    if stop != "</s>":  # which ends only the last answer, so that a recipe cannot tell where the others end
        assert trained_ids(recipe(str(tmp_path / "out"))) == ids


@pytest.mark.parametrize("name", sorted(shipped())[::6])
def test_real_templates_give_the_trained_ids(name, tmp_path):
    keys = recipe(tokenizer_for(shipped()[name]), per_turn=False)
    theirs, stops = saved(keys, tmp_path / "out")
    ids = trained_ids(keys)
    assert by_transformers(theirs, PLAIN)["input_ids"] == ids
    assert stops[0] in ids[-3:]


def test_a_call_without_content_is_rendered_as_it_was_trained(tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    keys = recipe(tokenizer_for("{{ tools | tojson }}" + template), WITH_CALL)
    assert by_transformers(saved(keys, tmp_path / "out")[0], WITH_CALL)["input_ids"] == trained_ids(keys)


def test_a_template_that_needs_nothing_is_saved_as_it_is_and_older_ones_go(tmp_path):
    tokenizer_for({"default": "old", "tool_use": "old"}, tags=False).save_pretrained(tmp_path / "out")
    assert saved(recipe(tokenizer_for()), tmp_path / "out")[0].chat_template == CHATML


def test_text_keeps_the_tokenizers_template_and_stops_at_its_eos(tmp_path):
    theirs, stops = saved(recipe(tokenizer_for(), {"text": "abc"}, ["<|done|>"], eos="<|done|>"), tmp_path / "out")
    assert theirs.chat_template == CHATML
    assert theirs.convert_ids_to_tokens(stops) == ["<|done|>", "</s>"]


def forget_template(store):
    manifest = msgspec.structs.replace(read_manifest(store), serving=[])
    (store / "manifest.json").write_bytes(seal(manifest)[0])


@pytest.mark.parametrize("remote", [False, True])
def test_a_frozen_store_needs_no_recipe(remote, run, request, tmp_path):
    (tmp_path / "chats.json").write_text(json.dumps([PLAIN]))
    source = {"files": "chats.json", "template": CHATML, "system": "Be brief."}
    keys = {"tokenizer": "bytes", "add_tokens": NEW, "sources": {"one": source}}
    place = request.getfixturevalue("s3") if remote else tmp_path / "frozen"
    assert run("prepare", keys, "--out", place).status == 0
    frozen = {"seq_len": 256, "batch_size": 1, "sources": {"one": {"store": str(place)}}}
    theirs, stops = saved(frozen | {"cache_dir": tmp_path / "other cache"}, tmp_path / "out")
    assert by_transformers(theirs, PLAIN)["input_ids"] == trained_ids(keys)
    assert stops == [257]
    if not remote:
        forget_template(place)
        with pytest.raises(tl.TokenloomError, match="does not record its chat template"):
            saved(frozen, tmp_path / "out")


def test_a_cached_store_without_its_template_takes_it_from_the_recipe(cache, tmp_path):
    keys = recipe("bytes", add_tokens=NEW, template=CHATML)
    ids = trained_ids(keys)
    (manifest,) = cache.rglob("manifest.json")
    forget_template(manifest.parent)
    assert by_transformers(saved(keys, tmp_path / "out")[0], PLAIN)["input_ids"] == ids


def test_sources_share_a_template_and_only_common_defaults_are_saved(tmp_path):
    keys = recipe(tokenizer_for(), system="One")
    keys["sources"] |= {"text": {"records": [{"text": "abc"}]}, "two": {"records": [PLAIN], "system": "Two"}}
    assert saved(keys, tmp_path / "out")[0].chat_template == CHATML
    keys["sources"]["two"]["template"] = "builtin"
    with pytest.raises(tl.TokenloomError, match='"one" and "two" have different chat templates'):
        saved(keys, tmp_path / "other")
    assert not (tmp_path / "other").exists()


class Letters:
    vocab_size = 128

    def encode(self, text):
        return list(text.encode())


def test_what_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"has no tokenizer\.json"):
        saved(recipe(Letters(), {"text": "abc"}), tmp_path / "out")
    with pytest.raises(tl.TokenloomError, match="none can be saved"):
        saved(recipe(None, {"input_ids": [1, 2, 3]}, kind="ids"), tmp_path / "out")
    (tmp_path / "file").touch()
    with pytest.raises(tl.TokenloomError, match="cannot write the tokenizer"):
        saved(recipe("bytes"), tmp_path / "file")
    with pytest.raises(tl.TokenloomError, match="local folder"):
        tl.Loader(recipe("bytes")).save_tokenizer("memory://folder")


@pytest.mark.parametrize("bos", [None, True, False])
@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2"])
def test_a_text_starts_as_it_did_in_training(name, bos, hub, tmp_path):
    given = {} if bos is None else {"bos": bos}
    keys = recipe(name if name == "bytes" else hub(name), {"text": "hello there"}, eos=False, **given)
    assert saved(keys, tmp_path / "out")[0]("hello there")["input_ids"] == trained_ids(keys)
