import random

import pytest
import xxhash
from corpora import jsonl, origins, recipe, sentences, splits, texts, train

import tokenloom as tl
from tokenloom.hashing import key
from tokenloom.select import dedupe

TEXTS = random.Random(0).choices(sentences(150), k=300)


def halves(text):
    return divmod(xxhash.xxh3_128_intdigest(text.encode()), 1 << 64)


def capped(documents, most, salt):
    def rank(document):
        value = halves(document[1])[1] ^ salt
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
        value = (value ^ value >> 27) * 0x94D049BB133111EB % (1 << 64)
        return value ^ value >> 31

    return sorted(sorted(documents, key=rank)[:most])


def slowly(dedupe=False, holdout=0, sample=None, max_validation=None, seed=0):
    """(line, text) of each split's documents."""
    documents = [(n + 1, text) for n, text in enumerate(TEXTS) if not (dedupe and text in TEXTS[:n])]
    held = [document for document in documents if halves(document[1])[0] < holdout * (1 << 64)]
    found = {"train": capped([each for each in documents if each not in held], sample, key(seed, "sample"))}
    return found | ({"validation": capped(held, max_validation, key("max_validation"))} if holdout else {})


@pytest.mark.parametrize("shard_bytes", [700, 1 << 20])
@pytest.mark.parametrize(
    "keys",
    [
        {"dedupe": True},
        {"holdout": 0.25},
        *({"sample": most} for most in (1, 50, 51, 52, 299, 300)),
        {"sample": 50, "seed": 7},
        {"holdout": 0.5, "max_validation": 9},
        {"dedupe": True, "holdout": 0.25, "sample": 40, "max_validation": 10},
    ],
    ids=str,
)
@pytest.mark.slow_except(6)
def test_selection_equals_the_obvious_one_wherever_shards_are_cut(tmp_path, monkeypatch, keys, shard_bytes):
    monkeypatch.setattr(dedupe, "PARTITION", 50)
    stores = splits(files=jsonl(tmp_path / "a.jsonl", TEXTS), shard_bytes=shard_bytes, **keys)
    for name, documents in slowly(**keys).items():
        assert texts(stores[name]) == [text for _, text in documents]
        assert origins(stores[name]) == [("a.jsonl", line) for line, _ in documents]
        assert stores[name].fingerprint == train(records=texts(stores[name])).fingerprint
    counts = stores["train"].counts
    assert counts.pop("records") == 300 == sum(map(len, stores.values())) + sum(counts.values())


@pytest.mark.parametrize("split", ["train", "validation"])
def test_batches_do_not_depend_on_where_shards_are_cut(split):
    keys = recipe(records=TEXTS, dedupe=True, holdout=0.3, seq_len=37, batch_size=4)
    small, large = (tl.Loader(keys, split=split, tensors="numpy", shard_bytes=size) for size in (200, 1 << 20))
    assert small.fingerprint == large.fingerprint
    assert [batch["targets"].tolist() for batch in small] == [batch["targets"].tolist() for batch in large]


def test_more_data_or_another_seed_moves_nothing_between_splits():
    before, after = splits(records=TEXTS[:100], holdout=0.2), splits(records=TEXTS, holdout=0.2, seed=3)
    for name, store in before.items():
        assert texts(after[name])[: len(store)] == texts(store)
    assert not set(texts(after["train"])) & set(texts(after["validation"]))


def test_selection_tokenizes_nothing_again(encoded):
    train(records=TEXTS)
    train(records=TEXTS, dedupe=True, holdout=0.1, sample=5, seed=2)
    assert len(encoded) == len(TEXTS)


def test_max_validation_caps_validation_files_and_leaves_test_alone():
    stores = splits(
        records=dict.fromkeys(("train", "validation", "test"), TEXTS), max_validation=7, held_out_copies="keep"
    )
    assert {name: len(store) for name, store in stores.items()} == {"train": 300, "validation": 7, "test": 300}


def test_a_sample_larger_than_the_split_warns():
    with pytest.warns(tl.TokenloomWarning, match="sample: 301 is more than the 300 documents"):
        assert len(train(records=TEXTS, sample=301)) == 300


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"records": TEXTS, "holdout": 1e-9}, "no documents in its validation split.*Raise it"),
        ({"records": TEXTS, "holdout": 0.999999999}, "no documents in its train split.*Lower it"),
        ({"records": TEXTS, "where": {"text": "x"}}, "no record passes where"),
        ({"records": [], "dedupe": True}, "has no records"),
        ({"records": ["", ""]}, "every record was left out.*records:1: empty text"),
        ({"records": {"train": TEXTS, "val": TEXTS}, "holdout": 0.1}, "both a holdout and validation"),
        ({"records": {"test": TEXTS}, "holdout": 0.1}, "holdout takes from train"),
        ({"records": TEXTS, "max_validation": 5}, "max_validation caps validation, and there is no such split"),
    ],
)
def test_an_empty_or_missing_split_is_an_error_that_leaves_no_store(cache, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        train(**keys)
    assert not list(cache.glob("stores/*"))
