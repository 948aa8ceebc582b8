"""s3:// under `files`, against a real server on loopback."""

import gzip
import json
import random
import socket
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import sentences, splits, texts, train

import tokenloom as tl
from tokenloom.storage.s3 import S3Url

s3fs = pytest.importorskip("s3fs")


def put(url, documents):
    data = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
    system, path = fsspec.url_to_fs(url)
    system.pipe_file(path, gzip.compress(data) if url.endswith(".gz") else data)
    return len(data)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each piece of an input that has arrived."""
    sizes, pieces = [], S3Url.stream

    def counted(self, start, stop, expected):
        for piece in pieces(self, start, stop, expected):
            if expected:
                sizes.append(len(piece))
            yield piece

    monkeypatch.setattr(S3Url, "stream", counted)
    return sizes


NAMES = [
    "a.jsonl",
    "b [1].jsonl.gz",
    "dev/c.jsonl",
    "sub/deep/d.jsonl",
    "sub/e_test.jsonl",
    "sub/e_train.jsonl",
    "sub/.f.jsonl",
    "README.md",
]


@pytest.mark.parametrize("service", ["s3", "memory"])
def test_urls_find_what_the_same_paths_find_on_a_disk(service, request, tmp_path):
    root = request.getfixturevalue("s3") if service == "s3" else f"memory://{uuid.uuid4().hex}"
    for name in NAMES:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        put(f"{root}/{name}", [name])
        put(f"{tmp_path}/data/{name}", [name])
    put(f"{root}/sub2.jsonl", ["sub2"])
    put(f"{tmp_path}/data/sub2.jsonl", ["sub2"])
    paths = ["", "/", "/sub", "/a.jsonl", "/b [1].jsonl.gz", "/*.jsonl", "/**/*.jsonl", "/*/*.jsonl", "/d*", "/?.jsonl"]

    def found(files):
        try:
            return {split: texts(store) for split, store in splits(files=files).items()}
        except tl.TokenloomError as error:
            assert "it would be trained on" in str(error)
            return texts(splits(files={"train": files})["train"])

    for path in [*paths, "/**", "/s*/"]:
        assert found(f"{tmp_path}/data{path}") == found(root + path), path


def test_portions_and_row_groups_are_downloaded_once(s3, fetched):
    rng = random.Random(0)
    documents = [rng.randbytes(500).hex() for _ in range(4000)]
    size = put(f"{s3}/a.jsonl", documents)
    with fsspec.open(f"{s3}/b.parquet", "wb") as file:
        pq.write_table(pa.table({"text": documents}), file, row_group_size=500)
    assert texts(train(files=s3, shard_bytes=1 << 20)) == documents * 2
    assert sum(fetched) < 2.3 * size


@pytest.mark.parametrize("limit", [None, 5])
def test_a_new_machine_that_shares_the_cache_downloads_no_input(s3, fetched, limit, monkeypatch, tmp_path):
    put(f"{s3}/in/a.jsonl", documents := sentences(20))
    train(files=f"{s3}/in", cache_dir=f"{s3}/cache", limit=limit)
    fetched.clear()
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "other"))
    assert texts(train(files=f"{s3}/in", cache_dir=f"{s3}/cache", limit=limit)) == documents[:limit]
    assert not fetched


def test_a_moved_object_is_a_hit_and_a_changed_one_a_miss(s3, fetched):
    put(f"{s3}/a.jsonl", ["one"])
    put(f"{s3}/moved.jsonl", ["one"])
    train(files=f"{s3}/a.jsonl")
    fetched.clear()
    assert train(files=f"{s3}/moved.jsonl").origin(0) == (f"{s3}/moved.jsonl", 1)
    assert not fetched
    put(f"{s3}/a.jsonl", ["two"])
    assert texts(train(files=f"{s3}/a.jsonl")) == ["two"]


@pytest.mark.parametrize("change", ["replaced", "emptied", "removed"])
def test_an_object_that_changes_while_it_is_read_is_an_error(s3, change, monkeypatch):
    put(url := f"{s3}/a.jsonl", sentences(5000))
    pieces = S3Url.stream

    def changing(self, start, stop, expected):
        if start:
            s3fs.S3FileSystem().rm(url) if change == "removed" else put(
                url, sentences(5000 * (change == "replaced"), 1)
            )
        return pieces(self, start, stop, expected)

    monkeypatch.setattr(S3Url, "stream", changing)
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl: changed while it was read"):
        train(files=url)


def test_an_empty_object_is_a_file_without_records(s3):
    put(f"{s3}/a.jsonl", [])
    put(f"{s3}/b.jsonl", ["one"])
    assert texts(train(files=[f"{s3}/a.jsonl", f"{s3}/b.jsonl"])) == texts(train(files=s3)) == ["one"]


def test_wrong_urls_are_refused(s3):
    put(f"{s3}/a.bin", ["one"])
    for url, message in {
        f"{s3}/none.jsonl": "no such file or folder",
        f"{s3}/*.csv": "matches nothing",
        s3: "only files of unknown type",
        "s3://no-bucket/a.jsonl": "no such bucket",
        "s3://*/a.jsonl": "cannot stand for a bucket",
        "s3://key:hu/sh@bucket/a.jsonl": "^s3://bucket/a.jsonl: credentials cannot be given",
        "nothing://a/b.jsonl": "cannot be used",
    }.items():
        with pytest.raises(tl.TokenloomError, match=message):
            train(files=url)


def test_wrong_credentials_and_an_outage_end_in_a_message(s3, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "0.5")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(tl.TokenloomError, match="access is refused"):
        train(files=f"{s3}/a.jsonl")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        s3fs.S3FileSystem.clear_instance_cache()
        with pytest.raises(tl.TokenloomError, match="still failing"):
            train(files=f"{s3}/a.jsonl")
