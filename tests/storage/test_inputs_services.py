"""Object stores whose ETags and sizes do not mean what they seem to."""

import gzip
import json

import fsspec
import pytest
import web_server
from corpora import sentences, texts, train

import tokenloom as tl
from benchmarks import s3_server

PLACEHOLDER = f'"{"0" * 32}-1"'


def lines(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


@pytest.fixture
def minio(monkeypatch):
    """Answers HEAD and GET as an S3 server does that has no ETags for its files."""
    s3fs = pytest.importorskip("s3fs")
    with web_server.running() as server:
        for name, value in s3_server.environment(server.server_port).items():
            monkeypatch.setenv(name, value)
        server.adjust = lambda handler, headers: headers.update(ETag=PLACEHOLDER)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("version", ["Last-Modified", None])
def test_objects_with_a_placeholder_etag_are_told_apart(minio, version):
    minio.version = version
    minio.files = {"bucket/a.jsonl": lines(["one"]), "bucket/b.jsonl": lines(["two"])}
    assert [texts(train(files=f"s3://{name}")) for name in minio.files] == [["one"], ["two"]]


def test_the_date_stands_in_for_a_placeholder_etag(minio):
    for day, text in [(1, "one"), (2, "two")]:
        stamp = {"ETag": PLACEHOLDER, "Last-Modified": f"Sat, 0{day} Jan 2000 00:00:00 GMT"}
        minio.adjust = lambda handler, headers, stamp=stamp: headers.update(stamp)
        minio.files["bucket/a.jsonl"] = lines([text])
        assert texts(train(files="s3://bucket/a.jsonl")) == [text]
    minio.served = 0
    assert (texts(train(files="s3://bucket/a.jsonl")), minio.served) == (["two"], 0)


class Service(fsspec.AbstractFileSystem):
    """One object, bucket/a.jsonl. What `info` and a listing say of it is set by the test."""

    protocol, cachable = "service", False
    data, described, listed, ranges = b"", None, None, True

    def info(self, path, **options):
        path = self._strip_protocol(path)
        return self._entry(self.described) if path.endswith(".jsonl") else {"name": path, "type": "directory"}

    def ls(self, path, detail=True, **options):
        return [self._entry(self.listed or self.described)]

    def _entry(self, facts):
        return {"name": "bucket/a.jsonl", "type": "file", "size": len(self.data)} | facts

    def cat_file(self, path, start=None, end=None, **options):
        return self.data[start:end] if self.ranges else self.data

    def get_file(self, path, target, **options):
        with open(target, "wb") as file:
            file.write(self.data)


@pytest.fixture
def service():
    class Fresh(Service):
        pass

    fsspec.register_implementation("service", Fresh, clobber=True)
    return Fresh


def test_an_etag_is_the_same_in_a_listing_and_in_quotes(service):
    service.data, service.listed, service.described = lines(["one"]), {"etag": "0x8D"}, {"etag": '"0x8D"'}
    assert texts(train(files="service://bucket")) == ["one"]


def test_a_placeholder_etag_does_not_hide_a_change(service):
    service.described = {"ETag": PLACEHOLDER}
    for text in ["one", "two"]:
        service.data = lines([text])
        assert texts(train(files="service://bucket/a.jsonl")) == [text]


@pytest.mark.parametrize("label", [{"contentEncoding": "gzip"}, {"content_settings": {"content_encoding": "gzip"}}])
@pytest.mark.parametrize("decoded", [True, False])
def test_an_encoded_object_is_read_whole(service, label, decoded):
    data = lines(documents := sentences(200))
    service.data, service.ranges = data if decoded else gzip.compress(data), False
    service.described = {"etag": "a", "size": len(gzip.compress(data))} | label
    assert texts(train(files="service://bucket/a.jsonl")) == documents


@pytest.mark.parametrize("version", [{"etag": "a"}, {}])
def test_an_object_that_is_longer_than_listed_is_refused(service, version):
    service.data, service.ranges = lines(["one", "two"]), False
    service.described = {"size": len(lines(["one"]))} | version
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl: the server sends more .*Content-Encoding"):
        train(files="service://bucket/a.jsonl")
