"""`tl.texts`: what a recipe trains on, without a tokenizer."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest
from chat_reference import chat
from corpora import jsonl, recipe, sentences, splits, texts, train
from scored_pages import write_pages

import tokenloom as tl
from tokenloom.read import text as text_files
from tokenloom.sources import texts as decoding

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def found(tokenizer=None, **keys):
    return list(tl.texts(recipe(tokenizer, **keys)))


def halves(record):
    return None if record["author"] == 3 else [record | {"text": record["text"][at::2]} for at in (0, 1)]


@pytest.mark.slow_except(2)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"where": {"topic": "maths"}, "limit": 30, "holdout": 0.3},
        {"map": halves, "dedupe": True, "holdout": 20},
        {"map": halves, "holdout": {"fraction": 0.3, "by": "author"}, "sample": 90, "seed": 3},
        {"keep": {"score": "meta.score"}, "select": {"score": {">": 3}}, "holdout": 0.2, "repeat": 2},
    ],
)
def test_they_are_the_texts_of_the_training_split(keys, tmp_path):
    keys = keys | {"files": write_pages(tmp_path), "shard_bytes": 2048}
    assert found(**keys) == texts(train(**keys))


def test_no_tokenizer_is_loaded_and_conditions_on_tokens_are_passed_over():
    keep = {"n": "n", "scores": {"field": "scores", "per": "token"}}
    records = [{"text": "a", "n": 1, "scores": [0.5]}, {"text": "b", "n": 2, "scores": [0.5]}]
    keys = {"records": records, "keep": keep, "select": {"length": {">": 9}, "n": 2}, "eos": "<end>"}
    assert found("not_made_yet.json", **keys) == ["b"]


def test_no_copy_of_what_any_source_holds_out_is_given(tmp_path):
    np.array([*b"in ids", 255, *b"held in text", 255, *b"kept id", 255], "<u2").tofile(tmp_path / "a.bin")
    np.array([*b"held in ids", 255], "<u2").tofile(tmp_path / "b.bin")
    files = {"train": str(tmp_path / "a.bin"), "validation": str(tmp_path / "b.bin")}
    late = [*sentences(300), "marked", {"text": "marked", "split": "test"}]
    sources = {
        "a": {"records": ["held in ids", "held in text", "kept"], "held_out_copies": "keep"},
        "b": {"records": {"train": late, "validation": ["held in text", "in ids"]}},
        "c": {"tokens": {"files": files, "dtype": "uint16", "separator": 255}},
        "d": {"synthetic": 100},
    }
    assert list(tl.texts({"tokenizer": "bytes", "sources": sources})) == ["kept", *sentences(300), "kept id"]


def test_conversations_give_their_messages_and_choices_their_texts():
    turns = chat(
        "s:Be kind.", "u:Hi", {"role": "assistant", "content": "Yo", "reasoning_content": "Hm"}, "u:So", "a:No"
    )
    keys = {"per_turn": True, "template": "some/model"}
    assert found(records=[{"messages": turns}], **keys) == ["Be kind.", "Hi", "Hm", "Yo", "So", "No"]
    assert found(records=[{"prompt": "Hi", "chosen": "Yo", "rejected": "No"}]) == ["Hi", "Yo", "No"]
    quiz = {"context": "A mill.", "question": "What?", "choices": ["Yo", "No"], "answer": 0}
    assert found(records=[quiz]) == ["A mill.", "What?", "Yo", "No"]


def test_conversations_are_held_out_as_they_are_under_any_template():
    records = [{"prompt": f"Q{n % 30}", "completion": f"A{n}"} for n in range(90)]
    keys = {"records": records, "holdout": 20, "template": "{% for m in messages %}{{ m.content }}|{% endfor %}"}
    store = splits(**keys)["train"]
    lines = [store.origin(at)[1] for at in range(len(store))]
    assert len(lines) < 90
    assert found(**keys) == [text for line in lines for text in records[line - 1].values()]


def test_stores_and_ids_are_decoded(run, monkeypatch):
    keys = {"records": sentences(50), "holdout": 5}
    assert run("prepare", recipe(**keys), "--out", "out").status == 0
    assert found(store="out") == found(**keys)
    ids = [{"input_ids": [255, *"a布é".encode() * 5]}]
    assert found("bytes", records=ids) == ["a布é" * 5]
    monkeypatch.setattr(decoding, "_DECODED_AT_ONCE", 10)
    assert "".join(found("bytes", records=ids)) == "a布é" * 5


def test_ids_without_a_tokenizer_are_left_out_with_a_warning(tmp_path):
    np.arange(9, dtype="<u2").tofile(tmp_path / "a.bin")
    tokens = {"tokens": {"files": str(tmp_path / "a.bin"), "dtype": "uint16"}}
    with pytest.warns(tl.TokenloomWarning, match='"a": has ids and no tokenizer'):
        assert list(tl.texts({"sources": {"a": tokens, "b": {"records": ["Hi"]}}})) == ["Hi"]
    with pytest.raises(tl.TokenloomError, match="No source of this recipe has training texts"):
        found(**tokens)


class Letters:
    vocab_size = 128

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def test_a_users_tokenizer_decodes_only_where_the_recipe_has_it(run):
    assert found(Letters(), records=[{"input_ids": [72, 105]}]) == ["Hi"]
    Path("letters.py").write_text(inspect.getsource(Letters))
    assert run("prepare", recipe("letters.py:Letters", records=["Hi"], eos=False), "--out", "out").status == 0
    assert found("letters.py:Letters", store="out") == ["Hi"]
    with pytest.raises(tl.TokenloomError, match="No source"):
        found(store="out")


def test_they_are_read_as_they_are_asked_for_and_the_cache_keeps_no_text(tmp_path, cache, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", [f"{n} " + "x" * 5000 for n in range(200)])
    keys = recipe(None, files=str(path), shard_bytes=200_000)
    assert len(list(tl.texts(keys))) == 200
    assert sum(file.stat().st_size for file in cache.rglob("*")) < path.stat().st_size / 4
    some = tl.texts(keys)
    assert [text[:2] for text in itertools.islice(some, 2)] == ["0 ", "1 "]
    path.write_bytes(path.read_bytes().replace(b"199 x", b"199 y"))
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl"):
        list(some)


def test_the_end_of_one_text_is_not_given(tmp_path):
    text = "\n".join(sentences(400))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    keys = {"files": str(tmp_path / "a.txt"), "holdout": 0.1}
    for _ in range(2):
        start, other = tl.texts({"sources": {"a": keys, "b": {"records": [text, "other"]}}})
    assert texts(train(**keys))[0].startswith(start)
    assert (round(len(start) / len(text), 1), other) == (0.8, "other")


def test_the_end_is_not_given_where_its_tokens_are_longer_than_the_others(tmp_path, hub):
    text = "".join(chr(0x4E00 + n * 7 % 3000) + "\n" * (n % 30 == 29) for n in range(6000))
    text += "\n".join(f"Here is another ordinary sentence about nothing, number {n}." for n in range(170))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    source = {"files": str(tmp_path / "a.txt"), "holdout": 0.1}
    keys = {"tokenizer": hub("openai-community/gpt2"), "sources": {"a": source}}
    line = tl.prepare(keys)["a"]["validation"].origin(0)[1]
    assert 200 < "".join(tl.texts(keys)).count("\n") + 1 < line


def test_a_long_text_file_comes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONG_TEXT_BYTES", 100)
    (tmp_path / "a.txt").write_text("line\n" * 50 + "end")
    assert found(files=str(tmp_path / "a.txt")) == ["line\n" * 50, "end"]
