"""A damaged index in the cache is built again, and changes no batch."""

import numpy as np
import pytest
from counting import served

import tokenloom as tl
from tokenloom.cache import index
from tokenloom.sources import lay_out
from tokenloom.store import npy, paged

TEXTS = [{"text": "word " * (n % 7 + 1) + str(n)} for n in range(90)]
CHATS = [{"prompt": f"Say {n}", "completion": "so " * (n % 5 + 1)} for n in range(40)]
PAIRS = [{"prompt": f"Say {n}", "chosen": "so", "rejected": "no"} for n in range(40)]
QUESTIONS = [{"question": f"{n}?", "choices": ["so", str(n)], "answer": 0} for n in range(40)]
RECIPES = {
    "pack": {"sources": {"a": {"records": TEXTS, "layout": "pack"}}},
    "pack in blocks": {"sources": {"a": {"records": TEXTS, "layout": "pack"}}, "shuffle": "blocks"},
    "windows": {"sources": {"a": {"records": TEXTS, "layout": "windows"}}},
    "masked concat": {"sources": {"a": {"records": CHATS, "layout": "concat"}}, "seq_len": 24},
    "pairs": {"sources": {"a": {"records": PAIRS}}},
    "choices": {"sources": {"a": {"records": QUESTIONS}}},
    "held-out copies": {"sources": {"a": {"records": {"train": TEXTS, "validation": TEXTS[::9]}}}},
}


@pytest.fixture(params=["checked at once", "checked by page"])
def small_indexes(request, monkeypatch):
    """So that small sources get indexes, with several pages."""
    monkeypatch.setattr(lay_out, "_WORTH_KEEPING", 0)
    if request.param == "checked by page":
        monkeypatch.setattr(index, "SMALL_BYTES", 64)
        monkeypatch.setattr(paged, "_PAGE_BYTES", 64)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize("name", RECIPES)
def test_a_flipped_bit_in_any_file_of_an_index_changes_no_batch(name, small_indexes, cache):
    keys = {"tokenizer": "bytes", "seq_len": 96, "batch_size": 4} | RECIPES[name]
    expected = served(tl.Loader(keys, tensors="numpy"))
    files = {path: path.read_bytes() for path in sorted(cache.glob("indexes/*/*"))}
    assert len(files) > 1
    for path, sound in files.items():
        first = npy.HEADER if path.suffix == ".npy" and len(sound) > npy.HEADER else 0
        for at in {first, (first + len(sound)) // 16 * 8}:
            flip(path, at)
            assert served(tl.Loader(keys, tensors="numpy")) == expected, f"{path.name}, byte {at}"
            path.write_bytes(sound)


def test_damage_is_told_once_and_mended_on_disk(small_indexes, cache):
    keys = {"tokenizer": "bytes", "seq_len": 96, "batch_size": 4} | RECIPES["pack"]
    expected = served(tl.Loader(keys, tensors="numpy"))
    (path,) = cache.glob("indexes/*/start.npy")
    sound = path.read_bytes()
    flip(path, -8)
    with pytest.warns(tl.TokenloomWarning, match="this index was damaged") as told:
        assert served(tl.Loader(keys, tensors="numpy")) == expected
    assert len(told) == 1 and path.read_bytes() == sound


@pytest.mark.parametrize("wrong", [-1, 10**9])
def test_a_search_that_a_damaged_page_misleads_is_made_again(wrong):
    sound = np.arange(0, 40_000, 2)
    checksums = paged.page_checksums(sound, range(paged.count_pages(sound)))
    damaged = sound.copy()
    damaged[len(sound) // 2] = wrong
    for value in (7, 20_000, 39_001):
        assert paged.Paged(damaged, checksums, lambda: sound).searchsorted(value) == sound.searchsorted(value)
