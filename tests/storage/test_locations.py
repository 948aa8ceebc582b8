"""A folder behaves the same on a disk and behind a URL."""

import pickle
import uuid

import pytest
import xxhash

from tokenloom.cache.cache import Cache
from tokenloom.storage.downloads import Mismatch

DATA = bytes(range(256)) * 4


@pytest.fixture(params=["disk", "s3", "memory"])
def store(request, tmp_path, cache):
    """Published, with a manifest.json and a data/a.bin."""
    places = {"disk": str(tmp_path / "place"), "memory": f"memory://{uuid.uuid4().hex}"}
    location = Cache(cache).locate(places.get(request.param) or request.getfixturevalue("s3")) / "store"
    assert not location.is_published() and location.is_vacant("")
    location.publish(draft(tmp_path / "first", DATA))
    return location


def draft(folder, data):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "a.bin").write_bytes(data)
    (folder / "manifest.json").write_text("{}")
    return folder


def test_a_folder_is_published_once_and_can_be_withdrawn(store, tmp_path):
    store.publish(draft(tmp_path / "second", b"other"))
    assert store.is_published() and not store.is_vacant("data")
    assert [child.name for child in store.children()] == ["data", "manifest.json"]
    assert (store / "data/a.bin").read_bytes() == DATA
    store.withdraw(tmp_path / "trash")
    assert not store.is_published()


def test_ranges_stop_at_the_end_of_a_file(store, tmp_path):
    file = pickle.loads(pickle.dumps(store / "data/a.bin"))
    assert file == store / "data" / "a.bin" and file.is_file() and file.size() == len(DATA)
    for start, stop in [(0, 1), (5, 300), (1000, 2000), (1024, 1030), (5000, 5001)]:
        assert file.read(start, stop) == DATA[start:stop]
    assert b"".join(file.pieces(7)) == DATA[7:]
    file.download(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == DATA


def test_what_is_missing_says_so(store):
    missing = store / "none"
    assert not missing.is_file() and missing.children() == []
    for read in (missing.read_bytes, missing.size, lambda: missing.read(0, 1)):
        with pytest.raises(FileNotFoundError):
            read()


def test_a_map_has_the_bytes_after_the_header_or_is_refused(store):
    file = store / "data/a.bin"
    assert file.map(DATA[:24], 1000, lambda: xxhash.xxh3_128_hexdigest(DATA[24:])).tobytes() == DATA[24:]
    with pytest.raises(Mismatch):
        file.map(DATA[:24], 1001, lambda: xxhash.xxh3_128_hexdigest(DATA[24:] + b"!"))
