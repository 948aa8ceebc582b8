import gzip
import multiprocessing
import os
import signal

import pytest
from corpora import jsonl, origins, output, sentences, shards, start, texts, train

import tokenloom as tl
from tokenloom.preparing import workers

TEXTS = sentences(200)
# Prints how many shards it wrote and the fingerprint. With HANG_AT, it stops just before it publishes that shard.
PREPARE = """
    import os, sys, time
    import tokenloom as tl
    from tokenloom.storage.local import LocalPath

    published, publish = [], LocalPath.publish
    def watched(target, folder):
        if target.name.rpartition("-")[2] == os.environ.get("HANG_AT"):
            print("hanging", flush=True)
            time.sleep(120)
        publish(target, folder)
        if "-" in target.name:
            published.append(target)
    LocalPath.publish = watched
    stores = tl.prepare({"tokenizer": "bytes", "shard_bytes": 1000, "sources": {"s": {"files": sys.argv[1]}}})
    print(len(published), stores["s"]["train"].fingerprint)
"""


@pytest.fixture
def archive(tmp_path):
    """One task of several shards."""
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(tmp_path / "a.jsonl", TEXTS).read_bytes()))
    return tmp_path / "a.jsonl.gz"


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_WORKERS", "2")
    monkeypatch.setattr(workers, "_WORTH_PROCESSES", 1)


def test_a_killed_run_goes_on_from_its_finished_shards(archive, cache, encoded):
    with start(PREPARE, archive, HANG_AT="3") as victim:
        assert victim.stdout.readline() == "hanging\n"
        victim.kill()
    before = shards(cache)
    assert len(before) == 3 and not list(cache.glob("stores/*"))
    store = train(files=archive, shard_bytes=1000)
    assert (texts(store), origins(store)) == (TEXTS, [("a.jsonl.gz", n + 1) for n in range(200)])
    assert store.counts == {"records": 200}
    assert before.items() < shards(cache).items() and len(encoded) < 160


def test_processes_share_the_work_and_outlive_one_that_holds_a_lock(archive, tmp_path, cache):
    files = tmp_path / "a.*"
    with start(PREPARE, files, HANG_AT="2") as victim:
        assert victim.stdout.readline() == "hanging\n"
        others = [start(PREPARE, files) for _ in range(3)]
        alone = start(PREPARE, files, TOKENLOOM_CACHE=str(tmp_path / "own"))
        total, fingerprint = output(alone).split()
        assert all(other.poll() is None for other in others)
        victim.kill()
    counts, fingerprints = zip(*(output(other).split() for other in others), strict=True)
    assert set(fingerprints) == {fingerprint}
    assert sum(map(int, counts)) <= int(total) - 2
    assert shards(cache).keys() == shards(tmp_path / "own").keys()


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
def test_worker_processes_write_the_same_bytes_as_threads(request, tmp_path, encoded):
    keys = {"files": jsonl(tmp_path / "a.jsonl", [*TEXTS, b"{", "", "\ud800"]), "on_error": "skip", "holdout": 0.2}
    train(**keys, shard_bytes=2000, cache_dir=tmp_path / "threads")
    request.getfixturevalue("pool")
    encoded.clear()
    train(**keys, shard_bytes=2000, cache_dir=tmp_path / "processes")
    assert not encoded
    threads, processes = (
        {path.relative_to(root): path.read_bytes() for path in root.glob("s*/*/*")}
        for root in (tmp_path / "threads", tmp_path / "processes")
    )
    assert threads and threads == processes


def test_a_killed_worker_is_one_message(archive, pool, monkeypatch):
    result, others = workers.Workers.result, set(multiprocessing.active_children())

    def kill_after(self, future):
        found = result(self, future)
        for child in set(multiprocessing.active_children()) - others:
            os.kill(child.pid, signal.SIGKILL)
        return found

    monkeypatch.setattr(workers.Workers, "result", kill_after)
    with pytest.raises(tl.TokenloomError, match="A worker process was killed"):
        train(files=archive, shard_bytes=1000)
