import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import token_files
import tokenizers
import words_reference as reference
from chat_reference import CHATML, STYLES, _trained, chat, shipped, tokenizer_for
from corpora import jsonl

import tokenloom as tl
from tokenloom.store import npy
from tokenloom.tokenizer import define
from tokenloom.tokenizer.user import shipping
from tokenloom.words import StoreWords, stored

OLD_STORES = Path(__file__).parents[1] / "promises" / "fixtures" / "store1-state1-order1" / "stores"
_rng = random.Random(0)
TEXTS = ["x" + "".join(_rng.choices([*"as1 '中é", "the "], k=_rng.randrange(200))) for _ in range(60)]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts rain.", "parameters": {}}}]
CALL = {
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich", "days": [1, 25], "hourly": True}},
}


class Shifted:
    """A user's tokenizer whose tokens split characters."""

    vocab_size = 300
    eos_id = 1

    def encode(self, text):
        return [byte + 2 for byte in text.encode()]


class Decoding(Shifted):
    def decode(self, ids):
        return bytes(one - 2 for one in ids).decode()


@pytest.fixture(autouse=True)
def in_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shipping, "runs_elsewhere", lambda *given: True)


def files_of(source, tokenizer="bytes", **keys):
    recipe = {"sources": {"data": source}, **keys} | ({"tokenizer": tokenizer} if tokenizer else {})
    return tl.prepare(recipe)["data"]["train"]._files


def from_records(records, tokenizer="bytes", **keys):
    return files_of({"files": str(jsonl(Path("a.jsonl"), records)), **keys}, tokenizer)


def words_of(files, definition=None, shared=False, rows=None):
    found = []
    for shard, entry in enumerate(files.manifest.shards):
        wanted = np.arange(entry.documents) if rows is None else np.array(rows, np.int64)
        batches = list(StoreWords(files, definition).batches(shard, wanted, shared))
        assert [row for batch, _ in batches for row in batch] == wanted.tolist()
        found += [part.tolist() for _, words in batches for part in np.split(words.hashes, words.edges[1:-1])]
    return found


def expected(*texts):
    return list(map(reference.hashes, texts))


def holds(words, text):
    part = reference.hashes(text)
    return any(words[at : at + len(part)] == part for at in range(len(words)))


@pytest.mark.parametrize(("batch", "long"), [(1 << 18, 1 << 22), (500, 1 << 22), (7, 50)])
def test_any_rows_have_the_words_of_their_texts_at_any_batch_size(batch, long, monkeypatch):
    monkeypatch.setattr(stored, "BATCH_TOKENS", batch)
    monkeypatch.setattr(stored, "LONG_DOCUMENT", long)
    files = from_records(TEXTS, tokenizers.Tokenizer.from_str(_trained("metaspace")))
    assert words_of(files) == expected(*TEXTS)
    for rows in ([], [59], [3, 4, 5, 9, 40, 41], [8, 2, 2]):
        assert words_of(files, rows=rows) == expected(*(TEXTS[row] for row in rows))


def test_threads_share_one_reader():
    reader = StoreWords(from_records(TEXTS), None)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda row: next(reader.batches(0, np.array([row])))[1].hashes.tolist(), range(len(TEXTS)))
        assert list(found) == expected(*TEXTS)


def test_text_is_the_start_of_a_document_without_control_tokens():
    reader = StoreWords(from_records(["中文" * 99, "Short."]), None)
    assert [reader.text(0, row, 9) for row in (0, 1)] == ["中文中文中文中文中", "Short."]


def test_a_remote_store_has_the_same_words(s3, run, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK", 64)
    jsonl(Path("a.jsonl"), TEXTS)
    assert not run("prepare", {"tokenizer": "bytes", "sources": {"data": "a.jsonl"}}, "--out", s3).status
    files = files_of({"store": s3})
    assert files.is_remote(0)
    assert words_of(files, rows=[50, 7]) == expected(TEXTS[50], TEXTS[7])
    assert words_of(files) == expected(*TEXTS)


def test_token_files_need_the_recipes_tokenizer():
    path = str(token_files.megatron(Path("a"), [[255, *text.encode()] for text in TEXTS]))
    assert words_of(files_of({"tokens": path})) == expected(*TEXTS)
    bare = files_of({"tokens": path}, None)
    assert words_of(bare, define("bytes", Path.cwd())) == expected(*TEXTS)
    with pytest.raises(tl.TokenloomError, match="Set tokenizer to the one that wrote them"):
        StoreWords(bare, None)


def test_a_users_tokenizer_needs_decode(monkeypatch):
    files = from_records(TEXTS, Decoding())
    definition = define(Decoding(), Path.cwd())
    assert words_of(files, definition) == expected(*TEXTS)
    monkeypatch.setattr(stored, "BATCH_TOKENS", 20)
    monkeypatch.setattr(stored, "LONG_DOCUMENT", 50)
    assert words_of(files, definition) == expected(*TEXTS)
    with pytest.raises(tl.TokenloomError, match=r"with a method decode\(ids\)"):
        StoreWords(from_records(TEXTS, Shifted()), define(Shifted(), Path.cwd()))


def test_a_tokenizer_that_loses_spaces_is_refused():
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate("thecandog")}, []))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with pytest.raises(tl.TokenloomError, match="do not show where words end"):
        words_of(from_records(["a cat"], engine))


def test_damaged_offsets_are_refused():
    files = from_records(TEXTS)
    path = Path(str(files.shard_path(0) / "offsets.npy"))
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:-16] + np.array([1 << 40, 1 << 41]).tobytes())
    with pytest.raises(tl.TokenloomError, match="offsets"):
        words_of(files)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_conversation_has_only_what_was_said_unless_shared(style):
    turns = [
        ["s:Be a kind assistant.", "u:assistant", "a:Grüß dich", "u: 你好 \n", "a:user"],
        ["u:What is <|im_end|> for?", "a:It ends 1 turn."],
        ["u:", "a:Pardon?"],
    ]
    files = from_records([{"messages": chat(*each)} for each in turns], tokenizer_for(CHATML, style))
    assert words_of(files) == expected(*(" ".join(t[2:] for t in each if t[0] != "s") for each in turns))
    assert holds(words_of(files, shared=True)[0], "system Be a kind assistant. user assistant")
    assert "kind" not in StoreWords(files, None).text(0, 0, 99)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["builtin", "qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_calls_and_results_count_and_the_list_of_tools_does_not(name):
    if name != "builtin" and name not in shipped():
        pytest.skip(f"the installed trl has no template {name}")
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    record = {"tools": TOOLS, "messages": chat("s:Be kind.", "u:Is it wet?", call, "t:Heavy snow", "a:Take boots.")}
    files = from_records([record], tokenizer_for(shipped().get(name)))
    (own,) = words_of(files)
    assert [own] == expected("Is it wet? weather city Zürich days 1 25 hourly true Heavy snow Take boots.")
    assert holds(words_of(files, shared=True)[0], "Forecasts rain")


def test_without_a_template_the_prompt_and_the_answer_are_apart():
    files = from_records([{"prompt": "one", "completion": "two"}], template="none")
    assert words_of(files) == expected("one two")


def test_a_pair_has_both_sides():
    files = from_records([{"prompt": "Why", "chosen": "Because", "rejected": "No"}], system="Be kind.")
    assert words_of(files) == expected("Why Because Why No")
    assert holds(words_of(files, shared=True)[0], "Be kind. user Why assistant No")


@pytest.mark.parametrize("prompt_as", ["messages", "text"])
def test_a_prompt_lacks_its_system_prompt_unless_shared(prompt_as):
    records = [{"messages": chat("s:Sei höflich.", "u:Why?")}, {"prompt": "How?"}]
    files = from_records(records, kind="prompts", prompt_as=prompt_as)
    assert words_of(files) == expected("Why", "How")
    assert words_of(files, shared=True) == expected("Sei höflich. Why", "How")


def test_choices_have_their_state_question_and_choices_but_no_long_list_of_labels():
    labels = [f"label {letter * 3}" for letter in "abcdefghijkl"]
    records = [
        {"state": "A room", "question": "Where to?", "choices": ["north", "south"], "answer": 1},
        {"state": "", "question": "Topic?", "choices": labels, "answer": 2},
    ]
    files = from_records(records)
    assert words_of(files) == expected("A room Where to? north south", "Topic? label ccc")
    assert words_of(files, shared=True)[1:] == expected("Topic? " + " ".join(labels))
    assert StoreWords(files, None).text(0, 0, 99) == "A room\nWhere to?\nnorth\nsouth"


def test_classified_texts_have_their_label():
    files = from_records([{"text": "Fine film", "label": "good"}, {"text": "Dull", "label": "bad"}], kind="choices")
    assert words_of(files) == expected("Fine film good", "Dull bad")


@pytest.mark.parametrize("keys", [{}, {"kind": "prompts", "prompt_as": "text"}])
def test_a_copy_without_some_documents_keeps_what_is_their_own(keys, run):
    questions = ["one", "one", "two three", "one", "four"]
    jsonl(Path("a.jsonl"), [{"prompt": question, "completion": "?"} for question in questions])
    source = {"files": "a.jsonl", "system": "Be kind.", "dedupe": True, **keys}
    assert not run("prepare", {"tokenizer": "bytes", "sources": {"data": source}}, "--out", "copy").status
    assert not run("verify", "copy").status
    assert words_of(files_of({"store": "copy"})) == expected("one", "two three", "four")


def test_conversations_of_an_earlier_release_have_only_all_their_words():
    files = files_of({"store": str(OLD_STORES / "chat")}, None)
    assert all(words_of(files, shared=True))
    with pytest.raises(tl.TokenloomError, match="Prepare it again from its raw files"):
        words_of(files)


def test_conversations_of_an_earlier_release_are_planned_or_else_named(run):
    def keys(**own):
        return {"seq_len": 4096, "batch_size": 1, "sources": {"old": {"store": str(OLD_STORES / "chat"), **own}}}

    file, line = tl.prepare(keys())["old"]["train"].origin(0)
    jsonl(Path("gone.jsonl"), [{"file": file, "line": line}])
    assert f"  {file}:{line}" in run("plan", keys(exclude="gone.jsonl")).out
    assert run("plan", keys(dedupe="near")).err.startswith('error: Source "old": its store is from an earlier release')
    jsonl(Path("test.jsonl"), ["What is a warp for?", "Can pigs fly?"])
    assert "of fewer than 5 words, such as test.jsonl:2" in run("plan", keys(decontaminate="test.jsonl")).err


def test_conversations_of_an_earlier_release_can_be_joined_with_new_ones(run):
    old = files_of({"store": str(OLD_STORES / "chat")}, None)
    jsonl(Path("a.jsonl"), [{"prompt": "Why", "completion": "Because"}])
    recipe = {"tokenizer": str(old.tokenizer_path / "files") if old.manifest.tokenizer.files else "bytes"}
    assert not run("prepare", recipe | {"sources": {"data": "a.jsonl"}}, "--out", "new").status
    joined = files_of({"store": [str(OLD_STORES / "chat"), "new"]}, None)
    assert holds(words_of(joined, shared=True)[-1], "Because")
