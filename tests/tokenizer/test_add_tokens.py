"""The recipe key add_tokens."""

import pickle
from pathlib import Path

import pytest
from chat_reference import CHATML, chat

import tokenloom as tl
from tokenloom.tokenizer import define, load, patterns
from tokenloom.tokenizer.added_tokens import with_tokens

NEW = ["<|im_start|>", "<|im_end|>"]


@pytest.fixture(params=["bytes", "huggingface", "tiktoken"])
def base(request, tiny, make_tiktoken, tmp_path):
    if request.param == "tiktoken":
        return make_tiktoken(tiny(), patterns.GPT2)
    (tmp_path / "base.json").write_text(tiny(added=[{"content": "</s>", "special": True}]))
    return "bytes" if request.param == "bytes" else str(tmp_path / "base.json")


def loader_of(tokenizer, source, add_tokens=NEW):
    keys = {"tokenizer": tokenizer, "add_tokens": add_tokens, "seq_len": 128, "batch_size": 1}
    return tl.Loader(keys | {"sources": {"one": source | {"special_tokens": "text"}}}, tensors="numpy")


def stored(loader):
    return tl.prepare(loader.cursor.run.stores.recipe)["one"]["train"][0].tolist()


def test_new_tokens_follow_the_last_id_and_other_text_keeps_its_ids(base, texts, rows):
    before = load(define(base, Path.cwd()))
    after = load(with_tokens(before.definition, NEW))
    assert [after.token_id(token) for token in NEW] == [before.vocab_size, before.vocab_size + 1]
    assert (after.vocab_size, after.bos_id, after.eos_id) == (before.vocab_size + 2, before.bos_id, before.eos_id)
    assert (after.adds_bos, after.wrap) == (before.adds_bos, before.wrap)
    assert rows(*after.encode_batch(texts + NEW)) == rows(*before.encode_batch(texts + NEW))
    assert load(with_tokens(after.definition, NEW[::-1])).control_tokens == after.control_tokens
    definitions = [with_tokens(before.definition, tokens) for tokens in ([], NEW, NEW[::-1], NEW[:1])]
    assert definitions[0] is before.definition
    assert len({definition.fingerprint for definition in definitions}) == 4


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_a_template_and_eos_use_them_and_the_data_cannot(base):
    loader = loader_of(base, {"records": [{"messages": chat("u:Say <|im_end|>", "a:No")}], "template": CHATML})
    end = loader.vocab_size - 1
    assert stored(loader).count(end) == 2
    assert loader.tokenizer.decode(stored(loader)).count("<|im_end|>") == 3
    ids = stored(loader_of(base, {"records": [{"text": "a <|im_end|> b"}], "eos": "<|im_end|>"}))
    assert ids.index(end) == len(ids) - 1


def test_a_pickled_loader_keeps_them():
    loader = loader_of("bytes", {"records": [{"text": "abc"}], "eos": NEW[1]})
    assert pickle.loads(pickle.dumps(loader)).tokenizer.token_id(NEW[1]) == 257


def test_an_added_token_that_was_text_becomes_a_control_token_with_its_id(tiny, from_json):
    before = from_json(tiny(added=[{"content": "<tool>"}]))
    after = load(with_tokens(before.definition, ["<tool>"]))
    assert after.control_tokens == {"<tool>": before.token_id("<tool>")}
    assert before.token_id("<tool>") not in after.encode("<tool>")


@pytest.mark.parametrize(
    ("tokens", "message"),
    [(["<a>", "<a>"], "listed twice"), (["§"], "two or more"), (["<a> "], "no space"), ("<a>", "add_tokens")],
)
def test_bad_lists_are_refused(tokens, message):
    with pytest.raises(tl.TokenloomError, match=message):
        loader_of("bytes", {"records": [{"text": "abc"}]}, tokens)


def test_what_cannot_be_extended_is_refused(tiny, from_json, train_sentencepiece):
    source = {"records": [{"text": "abc"}]}
    with pytest.raises(tl.TokenloomError, match="'as' is an ordinary token"):
        loader_of(from_json(tiny()), source, ["as"])
    with pytest.raises(tl.TokenloomError, match=r"add_tokens: .* has no tokenizer\.json"):
        loader_of(train_sentencepiece(), source)
    with pytest.raises(tl.TokenloomError, match="add_tokens needs a tokenizer"):
        loader_of(None, source)
