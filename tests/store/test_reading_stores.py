import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from corpora import BOS, output, recipe, sentences, splits, start, texts, train

import tokenloom as tl
from tokenloom.storage.local import LocalPath
from tokenloom.store import mmap_pool, npy
from tokenloom.store.checksummed_json import seal

TEXTS = sentences(40)
PAGE = Path(__file__).resolve().parents[2] / "docs/internals/store-format.md"


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def test_a_store_is_a_sequence_of_documents():
    store = train(records=TEXTS * 8, shard_bytes=4000)
    assert store[0].dtype == np.int64
    assert [store[n].tolist() for n in range(320)] == [ids.tolist() for ids in store]
    assert store[-1].tolist() == store[np.uint8(39)].tolist() == [BOS, *TEXTS[-1].encode()]
    assert store.num_tokens == sum(map(len, store))
    assert store.bytes_per_token == 1 - 320 / store.num_tokens
    for number in (320, -321):
        with pytest.raises(IndexError, match="not among the 320"):
            store[number]


def test_a_pickled_store_holds_no_tokens():
    store = train(records=["a" * 100_000])
    assert texts(store) == texts(pickle.loads(saved := pickle.dumps(store)))
    assert len(saved) < 1000


def test_the_reader_in_the_docs_reads_every_split(cache):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1].partition("\nstore = ")[0], names)
    for keys in ({}, {"holdout": 0.3}):
        shutil.rmtree(cache / "stores", ignore_errors=True)
        for split, store in splits(records=TEXTS, shard_bytes=300, **keys).items():
            found = names["documents"](only(cache, "stores/*"), cache, split)
            assert [ids.tolist() for ids in found] == [ids.tolist() for ids in store]


@pytest.mark.parametrize("pattern", ["shards/*/tokens.npy", "shards/*/offsets.npy", "stores/*/manifest.json"])
@pytest.mark.parametrize("harm", [lambda data: data[:-3], lambda data: data[:20] + b"?" + data[21:], None])
def test_a_cut_spoiled_or_missing_file_is_named(cache, pattern, harm):
    train(records=TEXTS)
    path = only(cache, pattern)
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    with pytest.raises(tl.TokenloomError, match=f"{path.name}: .*tokenloom verify"):
        train(records=TEXTS)[0]


def test_offsets_that_lead_outside_the_tokens_are_refused(cache):
    train(records=TEXTS)
    np.load(only(cache, "shards/*/offsets.npy"), mmap_mode="r+")[3] = 1 << 40
    with pytest.raises(tl.TokenloomError, match="offsets do not rise"):
        texts(train(records=TEXTS))


def test_a_newer_format_asks_for_an_upgrade(cache):
    train(records=TEXTS)
    only(cache, "stores/*/manifest.json").write_text('{"version": 3, "content": "anything"}')
    with pytest.raises(tl.TokenloomError, match=r"store format 3.*Upgrade"):
        train(records=TEXTS)


def test_a_manifest_cannot_name_a_path(cache):
    train(records=TEXTS)
    path = only(cache, "stores/*/manifest.json")
    manifest = json.loads(path.read_bytes())["content"]
    manifest["shards"][0]["name"] = "../elsewhere"
    path.write_bytes(seal(manifest)[0])
    with pytest.raises(tl.TokenloomError, match="cannot be parsed"):
        train(records=TEXTS)


def test_publishing_never_replaces(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
        LocalPath(tmp_path / "target").publish(tmp_path / name)
    assert (tmp_path / "target/file").read_text() == "first"


@pytest.mark.parametrize("edge", [1 << 31, 1 << 32])
def test_documents_past_32_bit_offsets(tmp_path, cache, edge):
    """Stretches the first document of a real shard with a hole, so that the others lie across the edge."""
    train(records=["a", "crossing", "beyond"])
    shard, hole = only(cache, "shards/*"), edge - 6
    tokens, offsets = np.load(shard / "tokens.npy"), np.load(shard / "offsets.npy")
    with (shard / "tokens.npy").open("wb") as file:
        file.write(npy.header(np.uint8, (len(tokens) + hole,)))
        file.seek(npy.HEADER + hole)
        file.write(tokens.tobytes())
    npy.write(shard / "offsets.npy", np.append(0, offsets[1:] + hole))
    manifest = json.loads(only(cache, "stores/*/manifest.json").read_bytes())["content"]
    for counted in (manifest["shards"][0], manifest["splits"]["train"]):
        counted["tokens"] += hole
    (cache / "manifest.json").write_bytes(seal(manifest)[0])

    keys = recipe(store=cache, seq_len=10, batch_size=1, shuffle=False)
    store = tl.prepare(keys)["s"]["train"]
    assert [bytes(store[n].tolist()) for n in (1, 2)] == [b"\xffcrossing", b"\xffbeyond"]
    loader = tl.Loader(keys, tensors="numpy")
    targets = [target for step in (-3, -2, -1) for target in loader[step]["targets"][0].tolist() if target > 0]
    assert bytes(targets) == b"\xffa\xffcrossing\xffbeyond"
    assert [segment.line for segment in loader[-1].segments][-1] == 3


def test_maps_are_let_go_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(mmap_pool, "MOST_MAPS", 3)
    store = train(records=TEXTS, shard_bytes=200)
    assert [bytes(store[n][1:].tolist()).decode() for n in range(40)] == TEXTS
    assert len(store._index._tokens.maps.arrays) <= 3


def test_thousands_of_shards_need_few_descriptors():
    script = """
        import os, resource
        import tokenloom as tl

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.fsync = lambda descriptor: None
        source = {"records": [f"{n:070}" for n in range(2000)], "dedupe": True}
        recipe = {"tokenizer": "bytes", "shard_bytes": 64, "seq_len": 71, "batch_size": 500, "sources": {"s": source}}
        print(sum(batch.num_targets for batch in tl.Loader(recipe, tensors="numpy")))
        print(len(os.listdir(os.environ["TOKENLOOM_CACHE"] + "/shards")))
    """
    pytest.importorskip("resource")
    assert output(start(script, TOKENLOOM_WORKERS="1")).split() == [str(2000 * 71), "2000"]
