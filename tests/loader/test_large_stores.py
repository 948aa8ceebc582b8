import gc
import weakref

import numpy as np
import pytest
import tokenizers
from counting import served, targets_of

import tokenloom as tl
from tokenloom.store import mmap_pool
from tokenloom.store.mmap_pool import MmapPool


def test_ids_may_be_wider_than_16_bits(corpora, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(66_000)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "wide.json"))
    sources = {"a": {"records": [{"text": "65535 65536 7 65999"}]}}
    loader = corpora.loader(sources, tokenizer=str(tmp_path / "wide.json"), shuffle=False, seq_len=3)
    assert targets_of(loader) == [65536, 7, 65999, 65535]


@pytest.mark.parametrize("layout", ["concat", "windows"])
@pytest.mark.parametrize("edge", [2**31, 2**32])
def test_offsets_may_be_wider_than_32_bits(corpora, layout, edge):
    loader = corpora.loader({"a": {"synthetic": 2**33, "layout": layout}}, seq_len=1000, batch_size=1, shuffle=False)
    (segment,) = loader[edge // 1000 + 1].segments
    assert (segment.start, segment.count) == (edge // 1000 * 1000 + 1000, 1000)


@pytest.mark.slow
def test_more_shards_than_descriptors_can_be_read(corpora):
    resource = pytest.importorskip("resource")
    recipe = corpora.recipe({"a": corpora.source([15] * 300, first=1000)}, shard_bytes=64, batch_size=600)
    assert len(tl.prepare(recipe)["a"]["train"]._index.sizes) > 256
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(targets_of(tl.Loader(recipe, tensors="numpy"))) == 4500
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_batches_are_the_same_when_maps_are_evicted(corpora, monkeypatch):
    sources = {"a": corpora.stock[7] | {"layout": "pack"}, "b": corpora.stock[3] | {"isolate": True}}
    expected = served(corpora.loader(sources, shard_bytes=200))
    monkeypatch.setattr(mmap_pool, "MOST_MAPS", 3)
    monkeypatch.setattr("tokenloom.batch.prefetch.AWAY_SECONDS", -1)
    assert served(corpora.loader(sources, shard_bytes=200)) == expected


def test_evicted_maps_are_closed_once_nobody_holds_them(monkeypatch):
    monkeypatch.setattr(mmap_pool, "MOST_MAPS", 4)
    monkeypatch.setattr(MmapPool, "_opened", 0)
    opened = []

    def open_one(number):
        opened.append(weakref.ref(array := np.full(3, number)))
        return array

    arrays = MmapPool(50, open_one)
    held = arrays.holding(np.array([0, 1]))
    for number in range(2, 50):
        assert arrays.holding(np.array([number])).arrays[number][0] == number
    gc.collect()
    assert sum(array() is not None for array in opened) <= 4 + 4
    assert held.addresses[1] == held.arrays[1].ctypes.data
    assert arrays.holding(np.arange(50)).addresses.all()
