"""Assembling a large store: what it gives, and what the process that does it reads."""

import itertools
import json
import shutil
from collections import Counter

import msgspec
import numpy as np
import pytest
from corpora import jsonl, sentences

import tokenloom as tl
from tokenloom.preparing import assemble, large_splits, survey
from tokenloom.preparing.build import Built, build_shards
from tokenloom.recipe import load_recipe
from tokenloom.sources.stores import SourceStores
from tokenloom.storage.local import LocalPath
from tokenloom.store import fingerprint
from tokenloom.store.checksummed_json import seal
from tokenloom.store.shard import Shard

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(fingerprint, "MOST_STREAMED", 50)
    monkeypatch.setattr(survey, "RUN_SHARDS", 3)
    monkeypatch.setattr(large_splits, "RUN_SHARDS", 3)


@pytest.fixture
def make(tmp_path):
    records = [{"text": text, "site": number // 4} for number, text in enumerate(sentences(300))]
    jsonl(tmp_path / "a.jsonl", records)
    jsonl(tmp_path / "b.jsonl", sentences(20, 1))

    def make(cache, shard_bytes=1500, **source):
        keys = {"tokenizer": "bytes", "shard_bytes": shard_bytes, "cache_dir": str(tmp_path / cache)}
        return keys | {"sources": {"web": {"files": str(tmp_path / "a.jsonl")} | source}}

    return make


@pytest.fixture
def reads(monkeypatch):
    """Counts the files of shards that are read or mapped, by their names."""
    counts = Counter()

    def counting(method):
        def counted(path, *arguments):
            if "/shards/" in str(path):
                counts[path.name] += 1
            return method(path, *arguments)

        return counted

    for name in ("read_bytes", "read", "map"):
        monkeypatch.setattr(LocalPath, name, counting(getattr(LocalPath, name)))
    return counts


def described(recipe):
    stores = tl.prepare(recipe)["web"]
    return {
        name: (store.fingerprint, store.bytes_per_token, [store.origin(n) for n in range(len(store))])
        for name, store in stores.items()
    }


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"holdout": 0.05},
        {"holdout": 0.4},
        {"holdout": 0.95},
        {"holdout": {"fraction": 0.2, "by": "site"}},
        {"holdout": 30},
        {"keep": ["site"], "holdout": 0.1},
    ],
    ids=str,
)
def test_a_store_is_the_same_from_sums_as_from_its_documents_at_any_shard_size(make, monkeypatch, tmp_path, keys):
    found = described(make("sums", **keys))
    assert described(make("one shard", 1 << 20, **keys)) == found
    monkeypatch.setattr(assemble, "large_splits", lambda *_: None)
    assert described(make("documents", **keys)) == found
    for one, other in zip(*(sorted(tmp_path.glob(f"{c}/stores/*/*.npy")) for c in ("sums", "documents")), strict=True):
        assert np.array_equal(np.load(one), np.load(other))
    assert all(fingerprint.is_summed(own) == (len(origins) > 50) for own, _, origins in found.values())


def test_the_manifest_takes_one_read_of_each_shard_json_and_none_of_an_array(make, reads):
    sources = SourceStores(load_recipe(make("cache")))
    job = sources.job("web")
    shards = build_shards(job, tasks := job.plan_tasks()).shards
    reads.clear()
    assemble.assemble(job, tasks, set())
    assert shards > 6
    assert reads == {"shard.json": shards}


def test_with_workers_and_a_holdout_this_process_reads_no_shard_not_even_to_look_for_copies(make, reads):
    def elsewhere(job, function, items, common=None):
        for item in items:
            before = reads.copy()
            result = function(job, item, common)
            reads.clear()
            reads.update(before)
            yield result

    def run(job, tasks):
        built = build_shards(job, tasks)
        reads.clear()
        return Built(built.shards, built.engines, elsewhere)

    splits = SourceStores(load_recipe(make("cache", holdout=0.1)), run).open_all()["web"].folder.manifest.splits
    assert splits["train"].documents + splits["validation"].documents == 300
    assert not reads


def test_copies_of_held_out_documents_are_still_removed(make, tmp_path):
    texts = sentences(150)
    jsonl(tmp_path / "a.jsonl", [{"text": text, "site": number} for number, text in enumerate(texts * 2)])
    stores = tl.prepare(make("cache", holdout={"fraction": 0.2, "by": "site"}))["web"]
    train, validation = ({ids.tobytes() for ids in stores[name]} for name in ("train", "validation"))
    assert not train & validation
    assert stores["train"].counts["held_out_copies"] > 20


def test_validation_files_beside_a_large_train_keep_their_streamed_fingerprint(make, tmp_path):
    files = {"validation": str(tmp_path / "b.jsonl"), "train": str(tmp_path / "a.jsonl")}
    both = described(make("cache", files=files))
    assert both["train"] == described(make("cache"))["train"]
    assert both["validation"] == described(make("cache", files=files["validation"]))["train"]


def test_shards_of_earlier_releases_have_no_sums_and_give_the_same_store(make, tmp_path):
    expected = described(make("cache"))
    shutil.rmtree(tmp_path / "cache/stores")
    for folder in itertools.islice((tmp_path / "cache/shards").iterdir(), 0, None, 2):
        info = msgspec.structs.replace(Shard.open(LocalPath(folder)).info, sums=None)
        (folder / "shard.json").write_bytes(seal(info)[0])
        assert "sums" not in json.loads((folder / "shard.json").read_bytes())["content"]
    assert described(make("cache")) == expected


def test_a_shard_that_is_removed_before_the_manifest_is_made_is_an_error(make, tmp_path):
    job = SourceStores(load_recipe(make("cache"))).job("web")
    build_shards(job, tasks := job.plan_tasks())
    shutil.rmtree(next((tmp_path / "cache/shards").iterdir()))
    with pytest.raises(tl.TokenloomError, match="shards were removed while they were prepared"):
        assemble.assemble(job, tasks, set())
