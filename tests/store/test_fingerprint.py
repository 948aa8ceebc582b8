"""Summed fingerprints: their definition, and the states and stores that have the other one."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from corpora import jsonl, sentences
from promises import freeze, observed

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.store import fingerprint
from tokenloom.store.fingerprint import WordSum, is_summed

FIXTURES = sorted((freeze.HERE / "fixtures").iterdir())
pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def as_specified(words):
    """docs/internals/store-format.md, a word at a time."""
    total = 0
    for word in reversed(words):
        total = (total * 0x1E3779B97F4A7C15F39CC0605CEDC835 + word) % (2**127 - 1)
    return xxhash.xxh3_128_hexdigest(len(words).to_bytes(8, "little") + total.to_bytes(16, "little"))[:24] + "00000002"


@pytest.fixture
def large_from(monkeypatch):
    return lambda documents: monkeypatch.setattr(fingerprint, "MOST_STREAMED", documents)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, 20_000])
def test_the_sums_of_any_parts_add_up_to_the_specified_fingerprint(size):
    random = np.random.default_rng(size)
    for words in random.integers(0, 2**64, size, np.uint64), np.full(size, 2**64 - 1, np.uint64):
        parts = np.split(words, np.sort(random.integers(0, size + 1, 5)))
        added = sum(map(WordSum.of, parts), WordSum())
        assert added == WordSum.of(words)
        assert added.fingerprint == as_specified(words.tolist())


def test_order_and_trailing_zeros_count():
    lists = [1, 2, 1, 3, 1], [1, 3, 1, 2, 1], [1, 2, 1, 3, 1, 0]
    assert len({WordSum.of(np.array(words, np.uint64)).fingerprint for words in lists}) == 3


def recipe(tmp_path, cache, **source):
    keys = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 2, "shard_bytes": 3000}
    return keys | {"cache_dir": str(tmp_path / cache), "sources": {"web": source}}


@pytest.mark.parametrize(
    "keys",
    [{}, {"holdout": 0.2}, {"keep": ["n"], "select": {"n": {">=": 30}}}, {"repeat": 2.1}],
    ids=lambda keys: next(iter(keys), "plain"),
)
@pytest.mark.parametrize("limits", [(1 << 22, 40), (40, 1 << 22)], ids=["old state", "old store"])
def test_a_state_resumes_under_the_other_definition_but_not_on_other_data(tmp_path, large_from, keys, limits):
    records = [{"text": text, "n": number} for number, text in enumerate(sentences(120))]
    files = str(jsonl(tmp_path / "a.jsonl", records))
    large_from(limits[0])
    first = tl.Loader(recipe(tmp_path, "first", files=files, **keys), tensors="numpy")
    first.seek(5)
    state = json.loads(json.dumps(first.state_dict()))

    def resumed(cache):
        large_from(limits[1])
        loader = tl.Loader(recipe(tmp_path, cache, files=files, **keys), tensors="numpy")
        large_from(40)
        assert loader.fingerprint != first.fingerprint
        loader.load_state_dict(state)
        return loader

    second = resumed("second")
    assert np.array_equal(next(iter(second))["targets"], first[5]["targets"])
    jsonl(tmp_path / "a.jsonl", records[:60] + records[:59:-1])
    with pytest.raises(tl.TokenloomError, match='the data of source "web" changed'):
        resumed("third")


@pytest.mark.slow
@pytest.mark.parametrize("version", FIXTURES, ids=lambda path: path.name)
def test_the_states_of_releases_resume_where_their_stores_are_prepared_again_with_sums(
    version, tmp_path, monkeypatch, large_from
):
    monkeypatch.chdir(shutil.copytree(version, tmp_path / "fixture"))
    runs = json.loads((version / "runs.json").read_bytes())
    batches = observed.load(version / "batches.json.gz")
    large_from(0)
    shutil.rmtree("stores")
    for source in (path.name for path in (version / "stores").iterdir()):
        steps = ["--set", "holdout_by=conversation"] if source == "chat" and version.name.endswith("order1") else []
        assert main(["prepare", f"{source}.yaml", "--out", f"stores/{source}", *steps]) == 0
        assert is_summed(tl.prepare({"sources": {"one": {"store": f"stores/{source}"}}})["one"]["train"].fingerprint)
    for name, run in runs.items():
        with observed.loader(run) as loader:
            loader.load_state_dict(state := run["states"][-1])
            found = observed.of_batch(next(iter(loader)))
        expected = next(batch for batch in batches[name] if batch["step"] >= state["step"])
        assert found | {"arrays": {key: found["arrays"][key] for key in expected["arrays"]}} == expected


def test_stores_of_both_definitions_join_and_are_seen_to_be_the_same(tmp_path, large_from):
    texts = sentences(90)

    def out(name, part, cache):
        (tmp_path / "r.yaml").write_text(
            json.dumps(recipe(tmp_path, cache, files=str(jsonl(tmp_path / "in.jsonl", part))))
        )
        assert main(["prepare", str(tmp_path / "r.yaml"), "--out", str(tmp_path / name)]) == 0
        return str(tmp_path / name)

    def joined(*stores):
        return tl.prepare(recipe(tmp_path, "joins", store=list(stores)))["web"]["train"].fingerprint

    old = out("old", texts[:50], "before")
    large_from(20)
    assert not is_summed(joined(old))
    assert joined(old, out("rest", texts[50:], "after")) == joined(out("all", texts, "after"))
    out("old", texts[:50], "after")  # it is the same store, and so no error
    with pytest.raises(tl.TokenloomError, match="is listed twice"):
        joined(old, out("new", texts[:50], "after"))
