"""https:// and hf:// under `files`, against a server on loopback."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import web_server
import zstandard
from corpora import origins, sentences, splits, texts, train

import tokenloom as tl

HUB = f"hf://{web_server.REPOSITORY}"
# What is read beyond each byte once: the start of the file, to tell its kind, and a little at each cut.
LOOKS = 1.3


def lines(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


def parquet(documents, **columns):
    pq.write_table(pa.table({"text": documents, **columns}), out := io.BytesIO(), row_group_size=200)
    return out.getvalue()


def noise(count, seed=0):
    """Documents of 1 KB that hardly compress."""
    rng = random.Random(seed)
    return [rng.randbytes(500).hex() for _ in range(count)]


FORMATS = {
    "a.jsonl": lines,
    "a.jsonl.gz": lambda documents: gzip.compress(lines(documents), 1),
    "a.jsonl.zst": lambda documents: zstandard.compress(lines(documents)),
    "a.jsonl.bz2": lambda documents: bz2.compress(lines(documents), 1),
    "a.jsonl.xz": lambda documents: lzma.compress(lines(documents), preset=0),
    "a.json": lambda documents: json.dumps([{"text": text} for text in documents]).encode(),
    "a.csv": lambda documents: "\n".join(["id,text", *(f"1,{text}" for text in documents)]).encode(),
    "a.parquet": parquet,
}


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    (tmp_path / "copies").mkdir()
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "copies"))
    for name, value in {"no_proxy": "127.0.0.1", "HF_TOKEN": "test-token", "TOKENLOOM_PATIENCE": "20"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(monkeypatch):
    with web_server.running() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def served(server, **keys):
    """The documents, and the bytes that preparing them downloaded."""
    before = server.served
    return texts(train(**keys)), server.served - before


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_downloaded_once_and_then_never(server, name, tmp_path):
    documents = noise(4000)
    data = server.files[name] = FORMATS[name](documents)
    keys = {"files": f"{server.url}/{name}", "shard_bytes": 1 << 20}
    found, downloaded = served(server, **keys)
    assert found == documents
    assert downloaded < len(data) * LOOKS + (700 << 10)
    assert served(server, **keys) == (documents, 0)
    assert not list((tmp_path / "copies").iterdir())


def test_shards_from_a_url_are_those_from_the_same_file_on_disk(server, tmp_path):
    server.files["a.jsonl"] = lines(sentences(500))
    (tmp_path / "a.jsonl").write_bytes(server.files["a.jsonl"])
    contents = []
    for number, files in enumerate([f"{server.url}/a.jsonl", f"file://{tmp_path}/a.jsonl"]):
        train(files=files, shard_bytes=2000, cache_dir=str(tmp_path / str(number)))
        contents.append(sorted(path.read_bytes() for path in tmp_path.glob(f"{number}/shards/*/*")))
    assert contents[0] == contents[1] != []


def test_only_the_parquet_columns_in_use_are_downloaded(server):
    documents = sentences(20_000)
    server.files["a.parquet"] = data = parquet(documents, other=noise(20_000))
    found, downloaded = served(server, files=f"{server.url}/a.parquet", fields={"text": "text"})
    assert found == documents
    assert downloaded < len(data) / 5


def test_a_long_document_is_downloaded_once(server):
    text = " ".join(noise(9000))
    server.files["a.txt"] = text.encode()
    found, downloaded = served(server, files=f"{server.url}/a.txt")
    assert found == [text]
    assert downloaded == len(text)


def test_limit_reads_only_the_start_and_a_new_machine_not_even_that(server, cache):
    documents = noise(8000)
    server.files["a.jsonl"] = lines(documents)
    keys = {"files": f"{server.url}/a.jsonl", "limit": 5, "shard_bytes": 100_000}
    found, downloaded = served(server, **keys)
    assert found == documents[:5]
    assert downloaded < 500_000
    shutil.rmtree(cache / "memos", ignore_errors=True)
    assert served(server, **keys) == (documents[:5], 0)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_reading_goes_on_where_a_connection_dropped(server, name):
    documents = noise(1000)
    server.files[name], server.most = FORMATS[name](documents), 50_000
    assert texts(train(files=f"{server.url}/{name}")) == documents


def test_a_busy_server_is_asked_again(server):
    server.files["a.jsonl"], statuses = lines(["one"]), [None, 503, 429, None, 500, 503]
    server.before = lambda handler: statuses.pop() if statuses else None
    assert texts(train(files=f"{server.url}/a.jsonl")) == ["one"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("manner", "again"),
    [
        ({"ranges": False, "offers_ranges": False}, 0),
        ({"ranges": False, "offers_ranges": False, "sizes": False}, 0),
        ({"ranges": False, "offers_ranges": False, "version": "Last-Modified"}, 0),
        ({"version": None}, 1),
        ({"ranges": False, "offers_ranges": False, "sizes": False, "version": None}, 1),
    ],
)
def test_a_plain_server_costs_one_download(server, name, manner, again, tmp_path):
    documents = sentences(2000)
    data = server.files[name] = FORMATS[name](documents)
    vars(server).update(manner)
    keys = {"files": f"{server.url}/{name}", "shard_bytes": 5000}
    assert served(server, **keys) == (documents, len(data))
    assert served(server, **keys) == (documents, again * len(data))
    assert not list((tmp_path / "copies").iterdir())


@pytest.mark.parametrize("manner", [{"ranges": False}, {"heads": False}])
def test_a_server_that_ignores_ranges_or_refuses_head_is_read(server, manner):
    documents = noise(300)
    server.files["a.jsonl"] = lines(documents)
    vars(server).update(manner)
    assert texts(train(files=f"{server.url}/a.jsonl", shard_bytes=100_000)) == documents


@pytest.mark.parametrize("version", ["ETag", None])
def test_a_changed_file_is_a_miss(server, version):
    server.version = version
    for text in ["one", "two"]:
        server.files["a.jsonl"] = lines([text])
        assert texts(train(files=f"{server.url}/a.jsonl")) == [text]


def test_files_with_the_same_date_and_size_are_told_apart_by_their_urls(server):
    server.version = "Last-Modified"
    server.before = lambda handler: server.files.update({"get.jsonl": lines([handler.path[-1]])})
    assert texts(train(files=[f"{server.url}/get.jsonl?id={n}" for n in "21"])) == ["1", "2"]


@pytest.mark.parametrize("key", ["token", "sp", "api_key", "policy", "expires", "sig", "se", "X-Amz-Date"])
def test_a_parameter_outside_a_signature_tells_files_apart(server, key):
    server.version = "Last-Modified"
    server.before = lambda handler: server.files.update({"get.jsonl": lines([handler.path[-1]])})
    urls = [f"{server.url}/get.jsonl?{key}={n}" for n in "21"]
    assert [texts(train(files=url)) for url in urls] == [["2"], ["1"]]
    server.before = lambda handler: setattr(handler, "path", f"/{handler.path[-1]}.jsonl")
    server.files = {f"{n}.jsonl": lines([n]) for n in "12"}
    assert texts(train(files=urls)) == ["1", "2"]


def test_a_token_does_not_decide_the_order_of_files(server):
    server.before = lambda handler: setattr(handler, "path", f"/{handler.path[-1]}.jsonl")
    server.files = {f"{n}.jsonl": lines([n]) for n in "12"}
    urls = [f"{server.url}/get.jsonl?token=a&id=2", f"{server.url}/get.jsonl?token=b&id=1"]
    assert texts(train(files=urls)) == ["1", "2"]


def test_each_user_has_a_file_of_their_own(server):
    server.version = "Last-Modified"
    for user in ["ann", "bob"]:
        server.files["mine.jsonl"] = lines([user])
        assert texts(train(files=server.url.replace("://", f"://{user}:hush@") + "/mine.jsonl")) == [user]


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
        "X-Goog-Credential={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}&x-amz-security-token={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sp=r&st={0}&se={0}&sv={0}&sr=b&sip={0}&sig={0}",
    ],
)
def test_a_url_that_is_signed_again_is_a_hit(server, query):
    server.files["a.jsonl"] = lines(["one"])
    train(files=f"{server.url}/a.jsonl?{query.format(1)}")
    assert served(server, files=f"{server.url}/a.jsonl?{query.format(2)}") == (["one"], 0)


def test_a_placeholder_etag_does_not_hide_a_change(server):
    server.adjust = lambda handler, headers: headers.update(ETag=f'"{"0" * 32}-1"')
    for text in ["one", "two"]:
        server.files["a.jsonl"] = lines([text])
        assert texts(train(files=f"{server.url}/a.jsonl")) == [text]


def test_an_etag_is_the_same_with_and_without_quotes(server):
    server.files["a.jsonl"] = lines(["one"])
    server.adjust = lambda handler, headers: headers.update(ETag="0x8D" if handler.command == "HEAD" else '"0x8D"')
    assert texts(train(files=f"{server.url}/a.jsonl")) == ["one"]


def decode_on_the_way(server, documents, headers):
    """HEAD describes the stored gzip, and GET sends all of the text, with no size."""
    server.files["a.jsonl"] = data = lines(documents)
    server.ranges = server.sizes = False
    stored = {"Content-Length": len(gzip.compress(data))} | headers
    server.adjust = lambda handler, sent: sent.update(stored if handler.command == "HEAD" else {})


@pytest.mark.parametrize("header", ["Content-Encoding", "x-goog-stored-content-encoding"])
def test_a_file_that_the_server_decodes_is_read_whole(server, header):
    decode_on_the_way(server, documents := sentences(200), {header: "gzip"})
    assert texts(train(files=f"{server.url}/a.jsonl")) == documents
    assert served(server, files=f"{server.url}/a.jsonl") == (documents, 0)


def test_a_file_that_is_longer_than_announced_is_refused(server):
    decode_on_the_way(server, sentences(200), {})
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl: the server sends more .*Content-Encoding"):
        train(files=f"{server.url}/a.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_file_that_arrives_encoded_is_read_whole(server, name):
    server.files[name] = gzip.compress(FORMATS[name](documents := sentences(200)))
    server.adjust = lambda handler, headers: headers.update({"Content-Encoding": "gzip"})
    assert texts(train(files=f"{server.url}/{name}")) == documents


def test_an_archive_that_is_labelled_as_encoded_is_read(server):
    server.files["a.jsonl.gz"] = gzip.compress(lines(["one"])) + gzip.compress(lines(["two"]))
    server.adjust = lambda handler, headers: headers.update({"Content-Encoding": "gzip"})
    assert texts(train(files=f"{server.url}/a.jsonl.gz")) == ["one", "two"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.jsonl.bz2", "a.parquet"])
@pytest.mark.parametrize("after", [2, 3])
def test_a_file_that_changes_while_it_is_read_is_an_error(server, name, after, cache):
    server.files[name], other = FORMATS[name](noise(1000)), FORMATS[name](noise(1000, seed=1))
    server.before = lambda handler: server.files.update({name: other}) if len(server.requests) > after else None
    with pytest.raises(tl.TokenloomError, match=rf"^{server.url}/{name}: changed while it was read"):
        train(files=f"{server.url}/{name}")
    assert not list(cache.glob("shards/*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_an_outage_midway_ends_in_a_message(server, name, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "0.3")
    server.files[name] = FORMATS[name](noise(1000))
    server.before = lambda handler: 503 if len(server.requests) > 3 else None
    with pytest.raises(tl.TokenloomError, match=rf"^{server.url}/{name}: still failing after .*HTTP 503"):
        train(files=f"{server.url}/{name}")


def test_a_server_that_stalls_or_is_gone_ends_in_a_message(server, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "0.3")
    ended = threading.Event()
    server.before = lambda handler: ended.wait(60) and 500
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in [server.url, f"http://127.0.0.1:{unused.getsockname()[1]}"]:
            with pytest.raises(tl.TokenloomError, match="still failing") as caught:
                train(files=url.replace("://", "://me:hush@") + "/a.jsonl?token=hush")
            assert "hush" not in "".join(traceback.format_exception(caught.value, limit=0))
    ended.set()


def test_secrets_reach_the_server_and_nothing_else(server, cache):
    server.files["a.jsonl"] = lines(["one"]) + b"{broken\n"
    url = server.url.replace("://", "://me:hush@") + "/a.jsonl?X-Amz-Signature=hush%2F"
    with pytest.raises(tl.TokenloomError, match=rf"^{server.url}/a.jsonl:2: "):
        train(files=url)
    with pytest.warns(tl.TokenloomWarning, match=rf"{server.url}/a.jsonl:2"):
        assert train(files=url, on_error="skip").origin(0) == (f"{server.url}/a.jsonl", 1)
        assert served(server, files=url + "anew", on_error="skip") == (["one"], 0)
    assert server.requests[0][1:] == ("/a.jsonl?X-Amz-Signature=hush%2F", "Basic bWU6aHVzaA==")
    assert not [path for path in cache.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("none.jsonl", None, "no such file on the server"),
        ("a.jsonl", 403, "access is refused"),
        ("*.jsonl", None, "cannot be searched with a glob"),
    ],
)
def test_a_wrong_url_is_named_without_its_query(server, path, status, message):
    server.before = lambda handler: status
    with pytest.raises(tl.TokenloomError, match=rf"/{path.replace('*', '.')}: .*{message}"):
        train(files=f"{server.url}/{path}?key=hush")


def test_https_needs_a_trusted_certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    certificate = web_server.make_certificate(tmp_path)
    with web_server.running(certificate) as server:
        server.files["a.jsonl"] = lines(sentences(9))
        with pytest.raises(tl.TokenloomError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
            train(files=f"{server.url}/a.jsonl")
        command = [sys.executable, "-m", "tokenloom", "prepare", f"{server.url}/a.jsonl", "--tokenizer", "bytes"]
        trusting = os.environ | {"SSL_CERT_FILE": str(certificate[0])}
        done = subprocess.run([*command, "--json"], env=trusting, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout)["sources"]["data"]["splits"]["train"]["documents"] == 9


@pytest.fixture
def hub(server):
    names = ["data/train-0.jsonl", "data/train-1.jsonl", "data/test 0.jsonl", "data/more/x.jsonl", "top.jsonl"]
    server.files |= {name: lines([name]) for name in names} | {"README.md": b"notes", ".gitattributes": b"*"}
    return server


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/top.jsonl", {"train": ["top"]}),
        ("@main/data/test 0.jsonl", {"train": ["data/test 0"]}),
        ("/data/train-*.jsonl", {"train": ["data/train-0", "data/train-1"]}),
        ("/data/train-?.jsonl", {"train": ["data/train-0", "data/train-1"]}),
        ("/*", {"train": ["top"]}),
        ("/**/[xy].jsonl", {"train": ["data/more/x"]}),
        ("/data", {"train": ["data/more/x", "data/train-0", "data/train-1"], "test": ["data/test 0"]}),
        ("", {"train": ["data/more/x", "data/train-0", "data/train-1", "top"], "test": ["data/test 0"]}),
    ],
)
def test_the_hub_gives_files_globs_and_folders(hub, path, expected):
    found = {split: texts(store) for split, store in splits(files=HUB + path).items()}
    assert found == {split: [f"{name}.jsonl" for name in names] for split, names in expected.items()}


def test_a_new_commit_downloads_only_what_it_adds(hub):
    hub.files["data/train-0.jsonl"] = lines(noise(2000))
    train(files=f"{HUB}/data/train-*")
    hub.files["data/train-9.jsonl"] = hub.files.pop("data/train-1.jsonl")
    assert served(hub, files=f"{HUB}/data/train-*")[1] == 0
    assert origins(train(files=f"{HUB}/data/train-*"))[-1] == ("train-9.jsonl", 1)
    hub.files["data/train-2.jsonl"] = lines(["new"])
    assert served(hub, files=f"{HUB}/data/train-*")[1] < 100_000


def test_a_store_on_the_hub_is_read_with_the_token(hub, run, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines(documents := sentences(20)))
    assert run("prepare", "a.jsonl", "--tokenizer", "bytes", "--out", "store").status == 0
    files = filter(os.path.isfile, (tmp_path / "store").rglob("*"))
    hub.files |= {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in files}
    hub.token = "test-token"
    assert texts(tl.prepare({"sources": {"a": {"store": f"{HUB}/store"}}})["a"]["train"]) == documents


def test_a_push_while_the_hub_is_read_changes_nothing(hub):
    hub.before = lambda handler: hub.files.update({"top.jsonl": b"{}"}) if "resolve" in handler.path else None
    assert texts(train(files=f"{HUB}/top.jsonl")) == ["top.jsonl"]


def test_the_hub_token_goes_to_the_hub_alone(hub, monkeypatch):
    hub.token = "test-token"
    with web_server.running() as storage:
        storage.commits, hub.blob_url = hub.commits, storage.url
        assert texts(train(files=f"{HUB}/top.jsonl")) == ["top.jsonl"]
    assert {token for _, _, token in storage.requests} == {None}
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(tl.TokenloomError, match=r"access is refused.*HF_TOKEN"):
        train(files=f"{HUB}/top.jsonl")


@pytest.mark.parametrize("entry", ["machine 127.0.0.1", "default"])
def test_the_hub_token_wins_over_a_netrc(hub, entry, tmp_path):
    hub.token = "test-token"
    (tmp_path / "netrc").write_text(f"{entry} login me password hush\n")
    with web_server.running() as storage:
        storage.commits, hub.blob_url = hub.commits, storage.url
        assert texts(train(files=f"{HUB}/top.jsonl")) == ["top.jsonl"]
    assert {token for _, _, token in storage.requests} == {"Basic bWU6aHVzaA=="}


@pytest.mark.parametrize("where", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize(
    "headers",
    [
        {"RateLimit": '"api";r=0;t=290'},
        {"RateLimit": '"pages";r=7;t=2, "api";r=0;t=290'},
        {"Retry-After": "290"},
        {"Retry-After": "Sat, 01 Jan 2000 00:04:50 GMT", "Date": "Sat, 01 Jan 2000 00:00:00 GMT"},
    ],
)
def test_a_rate_limit_is_waited_out_without_another_request(hub, headers, where, monkeypatch, caplog):
    monkeypatch.delenv("TOKENLOOM_PATIENCE")
    sleeps = hub.limit_rate(monkeypatch, headers, 290, where)
    assert texts(train(files=f"{HUB}/top.jsonl")) == ["top.jsonl"]
    assert len(sleeps) == 1
    assert 290 <= sleeps[0] <= 330
    assert "rate limit" in caplog.text


def test_a_rate_limit_that_never_ends_is_an_error(hub, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_PATIENCE")
    sleeps = hub.limit_rate(monkeypatch, {}, 290)
    hub.before = lambda handler: (429, {"RateLimit": '"api";r=0;t=290'})
    with pytest.raises(tl.TokenloomError, match=r"owner/name: .*wait 290 s.*TOKENLOOM_PATIENCE"):
        train(files=f"{HUB}/top.jsonl")
    assert (len(sleeps), len(hub.requests)) == (2, 3)


@pytest.mark.parametrize("sources", [1, 40])
def test_a_warm_start_asks_the_hub_once_however_many_files_it_names(server, sources):
    server.files = {f"data/{number:02}.jsonl": lines([f"text {number}"]) for number in range(40)}
    urls = [f"{HUB}/{name}" for name in server.files]
    recipe = {"tokenizer": "bytes", "sources": {f"s{n}": {"files": urls[n::sources]} for n in range(sources)}}
    tl.prepare(recipe)
    assert sum("/api/" in path for _, path, _ in server.requests) == 1 + 40 // web_server.PAGE
    server.requests.clear()
    assert sum(len(stores["train"]) for stores in tl.prepare(recipe).values()) == 40
    assert len(server.requests) == 1


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("path", ["/top.jsonl", "/data/train-?.jsonl", "/**/x.jsonl", "/data"])
def test_a_warm_cache_pinned_to_a_commit_makes_no_request(hub, path, limit, offline, monkeypatch):
    keys = {"files": f"{HUB}@{hub.commit()}{path}", "limit": limit}
    expected = texts(train(**keys))
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert (texts(train(**keys)), hub.requests) == (expected, [])


def test_offline_whatever_needs_the_hub_is_refused(hub, monkeypatch):
    pinned = f"{HUB}@{hub.commit()}"
    train(files=f"{pinned}/data/train-0.jsonl")
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for url in [f"{HUB}/data/train-0.jsonl", f"{pinned}/top.jsonl", f"{pinned}/data/train-1.jsonl"]:
        with pytest.raises(tl.TokenloomError, match="HF_HUB_OFFLINE"):
            train(files=url)
    assert not hub.requests


def test_a_damaged_listing_is_asked_for_again(hub, cache):
    train(files=f"{HUB}/data/train-*")
    (listing,) = (cache / "listings").iterdir()
    listing.write_bytes(listing.read_bytes().replace(b"train-1", b"trail-1"))
    assert texts(train(files=f"{HUB}/data/train-*")) == ["data/train-0.jsonl", "data/train-1.jsonl"]


def test_a_passing_404_is_not_remembered(hub):
    hub.before = lambda handler: 404 if "/tree/" in handler.path else None
    with pytest.raises(tl.TokenloomError, match=r"owner/name"):
        train(files=f"{HUB}/top.jsonl")
    hub.before = lambda handler: None
    assert texts(train(files=f"{HUB}/top.jsonl")) == ["top.jsonl"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/owner/other/a.jsonl", "no such repository"),
        (f"{HUB}@v9/top.jsonl", "no such repository or revision"),
        (f"{HUB}@{'a' * 40}/top.jsonl", "no such repository or revision"),
        (f"{HUB}/none/a.jsonl", "no such file or folder"),
        (f"{HUB}/data/*.csv", "matches nothing"),
        ("hf://datasets/name", "OWNER/NAME"),
    ],
)
def test_a_wrong_hub_url_is_refused(hub, url, message):
    with pytest.raises(tl.TokenloomError, match=message):
        train(files=url)
