import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from corpora import sentences
from scored_pages import loader, recipe

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.tokenizer import define, load

# The second half has much white space, so a place in the tokens says little about the place in the text.
TEXT = "".join(f"{line}{' ' * 40 * (n > 400)} é{n}\n" + "\n" * (n % 3 == 0) for n, line in enumerate(sentences(800)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT)


def splits(top=None, **source):
    return tl.prepare(recipe(top, **({"files": "a.txt"} | source)))["web"]


def lower_case_words():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(
        [TEXT], tokenizers.trainers.WordLevelTrainer(special_tokens=["?"], show_progress=False)
    )
    return tokenizer


class Letters:
    vocab_size = 1 << 17

    def encode(self, text):
        return list(map(ord, text))


def check(top, path, fraction, exact=True):
    text = Path(path).read_text()
    whole = splits(top, files=path)["train"][0]
    train, validation = splits(top, files=path, holdout=fraction).values()
    assert np.array_equal(np.concatenate([train[0], validation[0]]), whole)
    assert train.origin(0) == (path, 1)
    end = text.split("\n", validation.origin(0)[1] - 1)[-1]
    assert len(end.encode()) == pytest.approx(fraction * len(text.encode()), rel=0.05)
    ids = load(define(top["tokenizer"], Path())).encode(end)
    assert abs(len(ids) - validation.num_tokens) <= (1 if exact else 2)
    assert not exact or np.array_equal(validation[0][: len(ids)], ids)
    sizes = [round(part.bytes_per_token * part.num_tokens) for part in (train, validation)]
    assert sizes == [len(text.encode()) - len(end.encode()), len(end.encode())]


@pytest.mark.parametrize("fraction", [0.1, 0.55])
@pytest.mark.parametrize("make", [lambda: "bytes", lower_case_words, pytest.param(Letters, marks=pytest.mark.slow)])
def test_the_end_is_held_out_from_the_start_of_its_own_line(make, fraction):
    check({"tokenizer": make()}, "a.txt", fraction)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"])
@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_shakespeare_with_real_tokenizers(samples, hub, name):
    check({"tokenizer": hub(name)}, str(samples / "tinyshakespeare.txt"), 0.1, exact=False)


def test_another_fraction_tokenizes_nothing_even_after_pruning(encoded, run):
    first = splits(holdout=0.1)["validation"].num_tokens
    encoded.clear()
    assert run("cache", "--prune", "--unfinished").status == 0
    assert splits(holdout=0.2)["validation"].num_tokens > 1.9 * first
    assert not encoded


def test_without_a_line_break_no_character_is_cut():
    for length in range(1000, 1003):
        train, validation = tl.prepare(recipe(records=["東" * length], holdout=0.1))["web"].values()
        assert bytes(train[0][1:].tolist()).decode() + bytes(validation[0].tolist()).decode() == "東" * length


def test_a_record_keeps_its_line_and_gives_both_parts_its_columns():
    records = [{"text": ""}, {"text": TEXT, "id": "x", "each": list(range(len(TEXT.encode()) + 1))}]
    keep = {"id": "id", "each": {"field": "each", "per": "token"}}
    with pytest.warns(match="left out"):
        train, validation = tl.prepare(recipe(records=records, holdout=0.1, keep=keep))["web"].values()
    assert (train[0][-1], validation.origin(0)[1], validation.column("id")) == (ord("\n"), 2, ["x"])
    assert validation.column("each")[0].tolist() == records[1]["each"][train.num_tokens :]


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_it_is_served_copied_and_pickled(run, request, place):
    top = {"cache_dir": request.getfixturevalue("s3")} if place == "s3" else {}
    keys = recipe(top, files="a.txt", holdout=0.1, special_tokens="parse")
    assert run("prepare", keys, "--out", "frozen").status == run("verify", keys).status == 0
    for one in (keys, recipe(store="frozen")):
        both = [pickle.loads(pickle.dumps(loader(one, split=split))) for split in ("train", "validation")]
        assert sum(batch.num_bytes for own in both for batch in own) == len(TEXT.encode())
        assert both[1][0].segments[0].line > 900


def test_find_tells_on_which_side_a_line_is():
    finder = Finder(recipe(files="a.txt", holdout=0.1))
    start = splits(holdout=0.1)["validation"].origin(0)[1]
    found = [finder.record("a.txt", start + by).matches[0].split for by in (-1, 0, 1)]
    assert found == ["train", "validation", "validation"]


def test_damage_is_repaired(run, cache):
    keys = recipe(files="a.txt", holdout=0.1)
    before = splits(holdout=0.1)["validation"][0]
    with next(cache.glob("shards/*/tokens.npy")).open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\0")
    assert run("verify", keys).status == 1
    assert run("verify", keys, "--repair").status == 0
    assert np.array_equal(splits(holdout=0.1)["validation"][0], before)


def test_no_other_source_trains_on_a_whole_copy():
    sources = {"a": {"files": "a.txt", "holdout": 0.1}, "b": {"records": [TEXT, "other"]}}
    with pytest.warns(match="held out too"):
        assert len(tl.prepare(recipe() | {"sources": sources})["b"]["train"]) == 1


@pytest.mark.parametrize("other", [{"files": "a.txt", "holdout": 0.2}, {"files": {"validation": "a.txt"}}])
def test_two_sources_may_not_hold_out_different_parts_of_one_text(other):
    a = {"files": "a.txt", "holdout": 0.1}
    assert tl.prepare(recipe() | {"sources": {"a": a, "b": a | {"held_out_copies": "keep"}}})
    with pytest.raises(tl.TokenloomError, match="holds out another part of the same text"):
        tl.prepare(recipe() | {"sources": {"a": a, "b": other}})


def test_the_end_of_one_token_file_is_held_out(run):
    np.arange(1000, dtype="<u2").tofile("a.bin")
    keys = {"sources": {"web": {"tokens": {"files": "a.bin", "dtype": "uint16"}, "holdout": 0.25}}}
    assert run("prepare", keys, "--out", "frozen").status == 0
    for one in (keys, {"sources": {"web": {"store": "frozen"}}}):
        train, validation = tl.prepare(one)["web"].values()
        assert (train[0].tolist(), validation[0].tolist()) == (list(range(750)), list(range(750, 1000)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"files": "a.txt", "holdout": 500}, "give a fraction"),
        ({"records": ["abc"], "holdout": 0.1}, "too short"),
        ({"records": [{"prompt": TEXT, "completion": TEXT}], "holdout": 0.1}, "leaves none there"),
    ],
)
def test_what_has_no_end_to_hold_out_is_refused(source, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.prepare(recipe(**source))


@pytest.mark.slow
def test_a_huge_text_is_cut_in_bounded_memory():
    Path("a.txt").write_bytes(b"".join(b"line %9d of a text\r\n" % n for n in range(1, 1001)) * 3000)
    splits()
    tracemalloc.start()
    validation = splits(holdout=0.25)["validation"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert validation.origin(0) == ("a.txt", 2_250_001)
    assert peak < 40e6
