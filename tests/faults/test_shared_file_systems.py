"""A cache that several machines mount, where locks reach only one machine or do not exist."""

import errno
import gc
import os
import socket
import threading
import time
from pathlib import Path

import pytest
from corpora import start, texts, train

import tokenloom as tl
from tokenloom.cache import heartbeat, lease
from tokenloom.cache.cache import Cache
from tokenloom.cache.prune import prune
from tokenloom.storage import disk
from tokenloom.storage.local import LocalPath

fcntl = pytest.importorskip("fcntl")

# A job on a machine of its own. It is stopped where it would build a store's manifest, and again with the store open.
JOB = """
    import errno, fcntl, socket, sys, time
    def flock(*arguments):
        if sys.argv[1] != "localflock":
            raise OSError(getattr(errno, sys.argv[1]), "no locks")
    fcntl.flock, socket.gethostname = flock, lambda: "another"

    import tokenloom as tl
    from tokenloom.preparing import assemble
    from tokenloom.cache import lease
    lease._LEASE_RENEWAL_SECONDS = 0.01
    def stop(*arguments):
        print("stopped", flush=True)
        time.sleep(120)
    if sys.argv[2] == "building":
        assemble.assemble = stop
    stop(tl.prepare({"tokenizer": "bytes", "sources": {"s": {"records": ["a", "b"]}}}))
"""


@pytest.fixture
def elsewhere():
    jobs = []

    def begin(locks, stage):
        jobs.append(job := start(JOB, locks, stage))
        assert job.stdout.readline() == "stopped\n"
        return job

    yield begin
    for job in jobs:
        kill(job)


def kill(job):
    job.kill()
    job.wait()
    job.stdout.close()


def without_locks(monkeypatch, name):
    def flock(*arguments):
        raise OSError(getattr(errno, name), "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


@pytest.mark.parametrize("name", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_without_locks_a_store_is_prepared_leased_and_pruned(monkeypatch, cache, name):
    without_locks(monkeypatch, name)
    store = train(records=["a", "b"])
    assert len(prune(Cache(cache), older_than=-1).in_use) == 1 and texts(store) == ["a", "b"]
    del store
    gc.collect()
    assert len(prune(Cache(cache), older_than=-1).stores) == 1


def test_a_machine_that_dies_while_it_builds_holds_up_no_other(monkeypatch, elsewhere):
    kill(elsewhere("ENOSYS", "building"))
    without_locks(monkeypatch, "ENOSYS")
    found = []
    threading.Thread(target=lambda: found.append(train(records=["a", "b"])), daemon=True).start()
    until(lambda: found)
    assert texts(found[0]) == ["a", "b"]


def test_the_store_of_a_job_on_another_machine_stays_until_it_is_silent_for_a_day(cache, elsewhere):
    job = elsewhere("localflock", "open")
    (path,) = cache.glob("leases/*")
    os.utime(path, (1e9, 1e9))
    until(lambda: path.stat().st_mtime > 1e9)
    (store,) = prune(Cache(cache), older_than=-1).in_use
    kill(job)
    with pytest.raises(tl.TokenloomError, match=f"killed on another machine .* delete {path}"):
        prune(Cache(cache), keys=[store.key])
    os.utime(path, (time.time() - 25 * 3600,) * 2)
    assert len(prune(Cache(cache), older_than=-1).stores) == 1 and not path.exists()


@pytest.fixture
def flag(cache, monkeypatch):
    """The path for the flag of a cleaner on another machine."""
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        path = cache / "cleaners" / heartbeat.own_name("cleaner")
    path.parent.mkdir(parents=True)
    return path


def test_a_job_waits_for_a_cleaner_on_another_machine(cache, flag, monkeypatch):
    looks = []
    monkeypatch.setattr(lease, "last_renewed", lambda path: looks.append(heartbeat.last_renewed(path)) or len(looks))
    monkeypatch.setattr(lease, "_FLAG_SECONDS", 0)
    flag.touch()
    job = threading.Thread(target=lease.Lease(Cache(cache)).add, args=(["name"],), daemon=True)
    job.start()
    until(lambda: len(looks) > 3)
    assert job.is_alive()
    flag.unlink()
    until(lambda: not job.is_alive())


def test_a_job_gives_up_on_a_silent_cleaner_which_then_removes_nothing(cache, monkeypatch):
    train(records=["a"])
    gc.collect()
    monkeypatch.setattr(lease, "_FLAG_SECONDS", 0)
    leased, stores = lease.leased, []

    def stalled(place):
        held = leased(place)
        stores.append(train(records=["a"]))
        return held

    monkeypatch.setattr(lease, "leased", stalled)
    with pytest.raises(tl.TokenloomError, match="a job started while this command was stalled"):
        prune(Cache(cache), older_than=-1)
    assert texts(stores[0]) == ["a"]


@pytest.fixture
def lagging(monkeypatch, tmp_path):
    """Another machine is first with each folder, which this one sees only after it has listed the parent."""
    hidden, mkdir, stat, listdir = set(), os.mkdir, os.stat, os.listdir

    def second(path, *arguments, **keys):
        mkdir(path, *arguments, **keys)
        if Path(path).is_relative_to(tmp_path):
            hidden.add(str(path))
            raise FileExistsError(errno.EEXIST, "File exists", str(path))

    def stale(path, **keys):
        if str(path) in hidden:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return stat(path, **keys)

    def listing(path):
        hidden.difference_update([name for name in list(hidden) if os.path.dirname(name) == str(path)])
        return listdir(path)

    for name, function in {"mkdir": second, "stat": stale, "listdir": listing}.items():
        monkeypatch.setattr(os, name, function)
    return hidden


def test_folders_that_another_machine_has_just_made_are_waited_for(lagging, cache, tmp_path):
    assert texts(train(records=["a", "b"])) == ["a", "b"]
    assert list(cache.glob("used/*"))
    for name in ("ours", "theirs"):
        disk.make_folder(tmp_path / name)
        (tmp_path / name / "file").write_text(name)
    lagging.add(str(tmp_path / "theirs"))
    LocalPath(tmp_path / "theirs").publish(tmp_path / "ours")
    assert (tmp_path / "theirs" / "file").read_text() == "theirs"


def test_a_file_in_place_of_the_cache_is_not_blamed_on_permissions(cache):
    cache.touch()
    with pytest.raises(tl.TokenloomError, match="Check that it is a folder"):
        train(records=["a"])
