"""Small text files are encoded in bundles, to the very shards and messages that they give one by one."""

import pytest
from corpora import origins, sentences, texts, train

import tokenloom as tl
from tokenloom.preparing import bundles

TEXTS = [f"{text}\nand a second line" for text in sentences(120)]


def folder_of(path, changes):
    path.mkdir()
    for number, text in enumerate(TEXTS):
        (path / f"{number:03}.txt").write_bytes(changes.get(number, text.replace("\n", "\r\n").encode()))
    return path


def shard_files(cache):
    return {str(path.relative_to(cache)): path.read_bytes() for path in cache.glob("shards/*/*")}


@pytest.fixture
def one_group(monkeypatch):
    """Files are grouped by their hashes, and with small shards each would be alone."""
    monkeypatch.setattr("tokenloom.preparing.tasks._grouped", lambda items, shard_bytes: [items])


@pytest.mark.filterwarnings("ignore:.*3 of 120 records were left out")
@pytest.mark.parametrize("shard_bytes", [1000, 1 << 20])
@pytest.mark.parametrize("changes", [{}, {5: b"", 6: b"\xff", 50: b"a\nb\xe9", 119: b"<|bos|> here"}])
def test_bundles_give_the_shards_of_single_files(tmp_path, monkeypatch, one_group, shard_bytes, changes):
    keys = {"files": folder_of(tmp_path / "files", changes), "shard_bytes": shard_bytes, "on_error": "skip"}
    sizes = []
    parse = bundles.Bundle.parse
    monkeypatch.setattr(bundles.Bundle, "parse", lambda self: sizes.append(len(self.files)) or parse(self))
    store = train(cache_dir=tmp_path / "bundled", **keys)
    assert sum(sizes) > 100
    assert texts(store)[:5] == TEXTS[:5]
    assert origins(store)[-2] == ("118.txt", 1)

    monkeypatch.setattr(bundles, "_MOST_FILES", 1)
    train(cache_dir=tmp_path / "single", **keys)
    assert shard_files(tmp_path / "bundled") == shard_files(tmp_path / "single") != {}


def test_a_bad_file_in_a_bundle_is_named_with_its_line(tmp_path, one_group):
    with pytest.raises(tl.TokenloomError, match=r"050\.txt:2: not valid UTF-8 \(byte 0xe9\).*on_error: skip"):
        train(files=folder_of(tmp_path / "files", {50: b"a\nb\xe9", 60: b"\xff"}))


def test_an_empty_file_of_another_format_does_not_shift_the_origins(tmp_path, one_group):
    folder = folder_of(tmp_path / "files", {})
    (folder / "050a.jsonl").touch()
    assert origins(train(files=folder)) == [(f"{number:03}.txt", 1) for number in range(len(TEXTS))]


def test_a_task_of_bundles_goes_on_after_its_finished_shards(tmp_path, cache, one_group):
    keys = {"files": folder_of(tmp_path / "files", {}), "shard_bytes": 1000}
    train(**keys)
    whole = shard_files(cache)
    for number, folder in enumerate([*cache.glob("stores/*"), *cache.glob("shards/*-[2-9]")]):
        folder.rename(tmp_path / f"removed{number}")
    assert 0 < len(shard_files(cache)) < len(whole)
    assert texts(train(**keys)) == TEXTS
    assert shard_files(cache) == whole
