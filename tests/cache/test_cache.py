import errno
import gzip
import json
import os
import shutil

import pytest
from corpora import jsonl, origins, recipe, sentences, shards, texts, train, word_tokenizer

import tokenloom as tl
from tokenloom.cache import file_hashes
from tokenloom.cache.cache import Cache
from tokenloom.cache.lease import leased
from tokenloom.kinds.text.encoder import TextEncoder
from tokenloom.preparing import inputs
from tokenloom.read import InputFile

TEXTS = sentences(80)


def test_a_second_prepare_reads_nothing(tmp_path, cache, monkeypatch, encoded):
    monkeypatch.setattr(file_hashes, "SETTLED_NS", -1)
    path = jsonl(tmp_path / "a.jsonl", TEXTS)
    first, limited, before = train(files=path), train(files=path, limit=3), shards(cache)
    encoded.clear()
    monkeypatch.setattr(InputFile, "checksum", None)
    monkeypatch.setattr(inputs.Reader, "chunks", None)
    assert train(files=path, seq_len=9, seed=4, layout="pack").fingerprint == first.fingerprint
    assert train(files=path, limit=3).fingerprint == limited.fingerprint
    assert (encoded, shards(cache)) == ([], before)


def test_adding_a_file_tokenizes_only_that_file(tmp_path, encoded):
    jsonl(tmp_path / "data/a.jsonl", TEXTS[:30])
    jsonl(tmp_path / "data/c.jsonl", TEXTS[31:])
    train(files=tmp_path / "data")
    encoded.clear()
    jsonl(tmp_path / "data/b.jsonl", TEXTS[30:31])
    assert texts(train(files=tmp_path / "data")) == TEXTS
    assert encoded == [{"text": TEXTS[30]}]


def test_adding_a_tiny_file_tokenizes_only_its_group(tmp_path, encoded):
    for number, text in enumerate(TEXTS):
        jsonl(tmp_path / "data" / f"{number:02}.jsonl", [text])
    train(files=tmp_path / "data", shard_bytes=80_000)
    encoded.clear()
    jsonl(tmp_path / "data/10a.jsonl", ["new"])
    assert texts(train(files=tmp_path / "data", shard_bytes=80_000)) == [*TEXTS[:11], "new", *TEXTS[11:]]
    assert len(encoded) < 30


def test_a_moved_file_is_a_hit_under_its_new_name(tmp_path, encoded):
    train(files=jsonl(tmp_path / "a.jsonl", ["a"]))
    moved = (tmp_path / "a.jsonl").rename(tmp_path / "b.ndjson")
    assert origins(train(files=moved)) == [("b.ndjson", 1)]
    assert len(encoded) == 1


@pytest.mark.parametrize("remembered", [False, True])
def test_an_edit_that_keeps_size_and_mtime_is_a_miss(tmp_path, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(file_hashes, "SETTLED_NS", -1)
    path = jsonl(tmp_path / "a.jsonl", ["old"])
    before = path.stat()
    train(files=path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(jsonl(path, ["new"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(train(files=path)) == ["new"]


def test_two_tokenizers_of_one_name_are_told_apart(tmp_path):
    for words in (["?", "a", "b"], ["?", "b", "a"]):
        store = train(records=["a b"], tokenizer=word_tokenizer(tmp_path / "tokenizer.json", words))
        assert store[0].tolist() == [words.index("a"), words.index("b")]


def test_a_miss_without_prepare_says_what_changed_and_what_to_run(tmp_path):
    jsonl(tmp_path / "data/a.jsonl", ["old"])
    (path := tmp_path / "recipe.json").write_text(json.dumps(recipe(files="data", seq_len=4, batch_size=1)))
    tl.prepare(path)
    jsonl(tmp_path / "data/a.jsonl", ["new"])
    jsonl(tmp_path / "data/b.jsonl", ["more"])
    with pytest.raises(
        tl.TokenloomError, match=r"added: .*b.jsonl; edited: .*a.jsonl.*tokenloom prepare .*recipe.json"
    ):
        tl.Loader(path, prepare=False)


@pytest.mark.parametrize("tail", [[], [b'{"text": "half']])
def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, cache, monkeypatch, tail):
    path, encode = jsonl(tmp_path / "a.jsonl", TEXTS + tail), TextEncoder.encode
    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "encode", lambda self, records: jsonl(path, ["new"]) and encode(self, records))
        with pytest.raises(tl.TokenloomError, match=r"a\.jsonl: changed while it was read"):
            train(files=path)
    assert not shards(cache)
    assert texts(train(files=path)) == ["new"]


def test_a_full_disk_at_any_write_is_one_message_and_the_next_run_goes_on(tmp_path, monkeypatch, encoded):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(jsonl(tmp_path / "a.jsonl", TEXTS[:20]).read_bytes()))
    keys, room, repeated = {"files": path, "shard_bytes": 400, "dedupe": True}, 0, []

    def fsync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for writes in range(100):
        room, cache = writes, tmp_path / str(writes)
        try:
            train(**keys, cache_dir=cache)
            break
        except tl.TokenloomError as error:
            assert "No space left on device). Free some space" in str(error)
        assert not [*cache.glob("stores/*"), *cache.glob("tmp/*")]
        room = 1000
        encoded.clear()
        store = train(**keys, cache_dir=cache)
        assert (texts(store), origins(store)) == (TEXTS[:20], [("a.jsonl.gz", n + 1) for n in range(20)])
        repeated.append(len(encoded))
    assert repeated[0] == 20 and repeated[-1] == 0 and len(set(repeated)) > 2


def test_a_cache_that_cannot_be_made_is_one_message(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"cannot write to the cache.*set cache_dir"):
        train(records=["a"], cache_dir=jsonl(tmp_path / "file", []))
    with pytest.raises(tl.TokenloomError, match="no such home folder"):
        train(records=["a"], cache_dir="~no-such-user/cache")


def test_spoiled_notes_cost_only_time(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLED_NS", -1)
    train(files=jsonl(tmp_path / "a.jsonl", ["a"]))
    for note in [*cache.glob("memos/*"), *cache.glob("recent/*")]:
        note.write_bytes(b"[\xff")
    assert texts(train(files=tmp_path / "a.jsonl")) == ["a"]


def test_a_store_is_leased_for_as_long_as_it_is_held(cache):
    store = train(records=["a"])
    (name,) = os.listdir(cache / "stores")
    assert name in leased(Cache(cache))
    del store
    assert not leased(Cache(cache))


def test_joined_stores_share_a_tokenizer_or_one_that_only_adds_tokens(tmp_path):
    for name, words, added in (("base", "?ab", []), ("wider", "?ab", ["<x>"]), ("other", "?ba", [])):
        tokenizer = word_tokenizer(tmp_path / f"{name}.json", list(words), added)
        train(records=["a b a"], tokenizer=tokenizer, cache_dir=tmp_path / name)
        shutil.copy(next(tmp_path.glob(f"{name}/stores/*/manifest.json")), tmp_path / name)

    def join(*names, **keys):
        sources = {name: {"store": tmp_path / name} for name in names}
        return tl.Loader({"sources": sources, "seq_len": 2, "batch_size": 1}, tensors="numpy", **keys)

    assert join("base", "wider").vocab_size == 4
    with pytest.raises(tl.TokenloomError, match="the same id would mean two things"):
        join("base", "other")
    with pytest.raises(tl.TokenloomError, match="the same id would mean two things"):
        join("base", tokenizer="bytes")
    with pytest.raises(tl.TokenloomError, match="is not a store"):
        join("missing")
