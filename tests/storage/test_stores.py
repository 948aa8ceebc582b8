"""Stores and caches on a real S3 server."""

import collections
import dataclasses
import gc
import json
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import web_server

import tokenloom as tl
from tokenloom.batch.boundary_blocks import BoundaryBlocks
from tokenloom.cli import main
from tokenloom.order import shuffles
from tokenloom.storage.clients import filesystem
from tokenloom.storage.remote import Url
from tokenloom.store import npy

SMALL_BLOCK = 256


def write_texts(path, count=300, seed=0, longest=400):
    rng = random.Random(seed)
    texts = ("".join(rng.choices("abcdefgh ", k=rng.randint(1, longest))) for _ in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def recipe(source, **keys):
    return {
        "tokenizer": "bytes",
        "seq_len": 96,
        "batch_size": 6,
        "shard_bytes": 20_000,
        "sources": {"a": source},
    } | keys


def run(*arguments):
    try:
        return main([str(argument) for argument in arguments]) or 0
    except SystemExit as stopped:
        return stopped.code or 0


def copy_to(url, tmp_path, source, **keys):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe(source, **keys)))
    assert run("prepare", tmp_path / "recipe.json", "--out", url) == 0


def batches(keys, **arguments):
    with tl.Loader(keys, tensors="numpy", **arguments) as loader:
        return [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in loader]


def flip(url, at):
    system, path = filesystem(url)
    data = bytearray(system.cat_file(path))
    data[at] ^= 1
    system.pipe_file(path, bytes(data))


def objects(url, name):
    system, path = filesystem(url)
    return [f"s3://{found}" for found in system.find(path) if found.endswith(name)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Rows then cross blocks all the time."""
    monkeypatch.setattr(npy, "BLOCK", SMALL_BLOCK)


@pytest.fixture
def fetched(monkeypatch):
    """How often each block of tokens was received."""
    counts, read = collections.Counter(), Url.read

    def counting(self, start, stop):
        data = read(self, start, stop)
        if self.name == "tokens.npy":
            counts.update((self.text, at) for at in range(start, stop, npy.BLOCK))
        return data

    monkeypatch.setattr(Url, "read", counting)
    return counts


@pytest.mark.parametrize(
    ("keys", "top"),
    [
        ({}, {}),
        ({"isolate": True}, {"shuffle": "blocks"}),
        ({"layout": "pack"}, {"shuffle": False}),
        ({"layout": "windows", "crop": {"probability": 0.5}}, {"bucket": 3, "epochs": 2}),
        ({"layout": "random"}, {"steps": 40}),
    ],
)
def test_batches_from_a_remote_store_equal_local_ones(s3, tmp_path, small_blocks, keys, top):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 120), "holdout": 0.1}
    copy_to(s3, tmp_path, raw)
    for arguments in ({}, {"rank": 1, "world_size": 3, "format": "flat"}, {"split": "validation"}):
        assert batches(recipe({"store": s3} | keys, **top), **arguments) == batches(
            recipe(raw | keys, **top), **arguments
        )


@pytest.mark.parametrize("kind", ["chat", "pairs", "choices"])
def test_other_kinds_are_served_from_a_remote_store(s3, tmp_path, small_blocks, kind):
    rows = [{"prompt": f"Question {n}", "chosen": "yes " * (n % 7 + 1), "rejected": "no"} for n in range(60)]
    if kind == "choices":
        rows = [{"state": "s" * n, "question": f"q{n % 5}", "choices": ["x", "y"], "answer": n % 2} for n in range(60)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    raw = {"files": str(tmp_path / "a.jsonl"), "kind": kind}
    copy_to(s3, tmp_path, raw)
    assert batches(recipe({"store": s3})) == batches(recipe(raw))
    expected = [dataclasses.replace(segment, file="a.jsonl") for segment in tl.Loader(recipe(raw))[1].segments]
    assert tl.Loader(recipe({"store": s3}))[1].segments == expected


def test_remote_local_and_synthetic_sources_share_a_batch(s3, tmp_path, small_blocks):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 60)}
    copy_to(s3, tmp_path, raw)
    others = {
        "b": {"files": write_texts(tmp_path / "b.jsonl", 60, 1), "share": 0.3},
        "c": {"synthetic": 999, "share": 0.1},
    }
    assert batches(recipe({}, sources={"a": {"store": s3}} | others)) == batches(
        recipe({}, sources={"a": raw} | others)
    )


def test_a_remote_cache_is_a_hit_on_a_new_machine(s3, tmp_path, monkeypatch, capsys):
    raw = {"files": write_texts(tmp_path / "a.jsonl"), "dedupe": True, "holdout": 0.1, "sample": 200}
    expected = batches(recipe(raw, cache_dir=str(tmp_path / "local")))
    assert batches(recipe(raw, cache_dir=s3)) == expected
    assert not (tmp_path / "cache" / "shards").exists()
    for url in objects(s3, ".npy"):
        system, path = filesystem(url)
        assert system.cat_file(path) == (tmp_path / "local" / url.removeprefix(f"{s3}/")).read_bytes()
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "another machine"))
    assert batches(recipe(raw, cache_dir=s3), prepare=False) == expected


def test_an_upload_that_stops_leaves_nothing_that_looks_complete(s3, tmp_path, monkeypatch):
    raw = {"files": write_texts(tmp_path / "a.jsonl")}
    upload, sent = Url.upload, []

    def failing(self, file):
        sent.append(self)
        if len(sent) >= 9:
            raise tl.TokenloomError("the network went away")
        upload(self, file)

    with monkeypatch.context() as patch, pytest.raises(tl.TokenloomError, match="went away"):
        patch.setattr(Url, "upload", failing)
        tl.prepare(recipe(raw, cache_dir=s3))
    with pytest.raises(tl.TokenloomError, match="is not in s3://"):
        tl.Loader(recipe(raw, cache_dir=s3), prepare=False)
    assert batches(recipe(raw, cache_dir=s3)) == batches(recipe(raw))


def test_machines_that_share_no_lock_may_prepare_at_once(s3, tmp_path):
    keys = recipe({"files": write_texts(tmp_path / "a.jsonl"), "holdout": 0.2}, cache_dir=s3)
    (tmp_path / "recipe.json").write_text(json.dumps(keys))
    command = [sys.executable, "-m", "tokenloom", "prepare", tmp_path / "recipe.json"]
    machines = [subprocess.Popen(command, env=os.environ | {"TOKENLOOM_CACHE": str(tmp_path / n)}) for n in "123"]
    assert [machine.wait(300) for machine in machines] == [0, 0, 0]
    assert run("verify", tmp_path / "recipe.json") == 0
    assert batches(keys, prepare=False) == batches(keys | {"cache_dir": str(tmp_path / "local")})


def test_verify_finds_and_repairs_a_flipped_byte_in_a_remote_cache(s3, tmp_path, capsys):
    keys = recipe({"files": write_texts(tmp_path / "a.jsonl")}, cache_dir=s3)
    (tmp_path / "recipe.json").write_text(json.dumps(keys))
    tl.prepare(keys)
    flip(damaged := objects(s3, "tokens.npy")[1], 500)
    with pytest.raises(tl.TokenloomError, match=r"tokens\.npy: block 0 does not match its checksum"):
        batches(keys)
    assert run("verify", tmp_path / "recipe.json", "--json") == 1
    assert damaged.split("/")[-2] in capsys.readouterr().out
    assert run("verify", tmp_path / "recipe.json", "--repair") == 0
    assert batches(keys) == batches(keys | {"cache_dir": str(tmp_path / "local")})


def test_a_remote_store_can_be_copied_back_and_is_never_overwritten(s3, tmp_path, capsys):
    raw = {"files": write_texts(tmp_path / "a.jsonl"), "holdout": 0.1}
    copy_to(s3, tmp_path, raw)
    copy_to(s3, tmp_path, raw)
    copy_to(tmp_path / "back", tmp_path, {"store": s3})
    assert batches(recipe({"store": str(tmp_path / "back")})) == batches(recipe(raw))
    assert run("prepare", write_texts(tmp_path / "b.jsonl", seed=1), "--tokenizer", "bytes", "--out", s3) == 2
    assert "holds another store" in capsys.readouterr().err
    with pytest.raises(tl.TokenloomError, match="is not a store"):
        tl.Loader(recipe({"store": f"{s3}/nothing"}))


def test_training_starts_early_and_ranks_fetch_each_block_once(s3, tmp_path, small_blocks, fetched, monkeypatch):
    monkeypatch.setattr(shuffles, "GROUP_TOKENS", 1024)
    monkeypatch.setattr(shuffles, "GROUPS_AT_ONCE", 4)
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl")})
    keys = recipe({"store": s3}, shuffle="blocks")
    total = sum(-(-shard.tokens // SMALL_BLOCK) for shard in tl.prepare(keys)["a"]["train"]._files.manifest.shards)
    tl.Loader(keys)[0]
    assert 0 < len(fetched) <= 12 < total / 10
    ranks = [threading.Thread(target=batches, args=[keys], kwargs={"rank": r, "world_size": 3}) for r in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert len(fetched) == total
    assert set(fetched.values()) == {1}


def test_a_seam_is_open_until_both_of_its_neighbours_have_been_seen():
    seams = BoundaryBlocks(np.array([4, 0, 6, 3]), [0, 3, 4])

    def see(blocks, number=0):
        new = seams.see(*np.array(blocks).T, {0: number})
        return new, list(zip(*(part.tolist() for part in seams.open()), strict=True))

    assert see([(0, 2), (0, 3), (2, 0), (2, 1)]) == (4, [(0, 2), (2, 1)])
    assert see([(2, 1), (2, 2), (2, 3)]) == (2, [(0, 2), (2, 3)])
    assert see([(2, 4), (2, 5), (0, 0)]) == (3, [(0, 0), (0, 2)])
    assert see([(0, 1), (0, 2)], number=1) == (2, [(0, 1), (0, 2)])


def test_blocks_are_fetched_before_their_step(s3, tmp_path, small_blocks, fetched):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl", 100)})
    with tl.Loader(recipe({"store": s3})) as loader:
        total = sum(-(-shard.tokens // SMALL_BLOCK) for shard in loader.cursor.run.files["a"].manifest.shards)
        steps = iter(loader)
        next(steps), next(steps)
        deadline = time.monotonic() + 120
        while len(fetched) < total and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (len(fetched), loader.step) == (total, 2)


def test_downloads_stay_within_their_limit(s3, tmp_path, cache):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 40, longest=300_000)}
    top = {"seq_len": 8192, "shard_bytes": 2 << 20, "download_bytes": 2 << 20}
    copy_to(s3, tmp_path, raw, **top)
    with pytest.warns(tl.TokenloomWarning, match="Set shuffle: blocks"):
        tl.Loader(recipe({"store": s3}, **top))
    remote, local = (
        tl.Loader(recipe(source, **top, shuffle=False), tensors="numpy") for source in ({"store": s3}, raw)
    )
    assert len(remote) * 6 * 8192 > 5 << 20
    for one, other in zip(remote, local, strict=True):
        assert np.array_equal(one["targets"], other["targets"])
    remote.close()
    assert sum(file.stat().st_size for file in (cache / "downloads").glob("[!.]*")) <= (2 << 20) + npy.BLOCK


def test_a_damaged_download_is_fetched_again(s3, tmp_path, cache):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl"), "holdout": 0.1})
    keys = recipe({"store": s3, "layout": "pack"})
    expected = batches(keys)
    for file in (cache / "downloads").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert batches(keys) == expected


class Relay:
    """Stands between the client and the server, and can refuse connections or swallow requests."""

    def __init__(self, port):
        self.mode, self._target = "up", ("127.0.0.1", port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        try:
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(self._target)
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()
        except OSError:
            return

    def _pass(self, source, sink):
        try:
            while (data := source.recv(1 << 16)) and self.mode != "drops":
                if self.mode == "up":
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
            source.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        source.close()


@pytest.fixture
def relay(s3, s3_port, monkeypatch):
    relay = Relay(s3_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.listener.getsockname()[1]}")
    yield relay
    relay.listener.close()


@pytest.mark.parametrize("mode", ["drops", "hangs"])
def test_an_outage_ends_in_an_error_and_no_row_is_skipped(s3, relay, tmp_path, monkeypatch, small_blocks, mode):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 100)}
    copy_to(s3, tmp_path, raw)
    loader, served = tl.Loader(recipe({"store": s3}), tensors="numpy"), []
    relay.mode = mode
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "1")
    with pytest.raises(tl.TokenloomError, match=r"s3://.*still failing after \d+ tries"):
        served.extend(loader)
    assert loader.step == 0

    # A short outage is ridden out.
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "60")
    relay.mode = "drops"
    threading.Timer(0.5, setattr, (relay, "mode", "up")).start()
    served.extend(loader)
    assert [batch["targets"].tolist() for batch in served] == [batch["targets"] for batch in batches(recipe(raw))]


def start(script, *arguments, **keys):
    """A process that has `loader`, of the recipe in its first argument, with small blocks."""
    opening = f"""
import json, os, sys, threading, time
import tokenloom as tl
from tokenloom.storage import remote
from tokenloom.store import npy
npy.BLOCK = {SMALL_BLOCK}
loader = tl.Loader(json.loads(sys.argv[1]), tensors="numpy")
"""
    command = [sys.executable, "-c", opening + script, *map(json.dumps, arguments)]
    return subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **keys)


def finish(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


RANK = """
read, asked = remote.Url.read, []
def counting(self, start, stop):
    asked.extend(f"{self} {at}" for at in range(start, stop, npy.BLOCK) if self.name == "tokens.npy")
    return read(self, start, stop)
remote.Url.read = counting
print(flush=True), input()
print(json.dumps([[batch["targets"].tolist() for batch in loader], asked]))
"""


def test_ranks_in_separate_processes_share_their_downloads(s3, tmp_path, small_blocks):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 150)}
    copy_to(s3, tmp_path, raw)
    ranks = [start(RANK, recipe({"store": s3}), env=os.environ | {"RANK": r, "WORLD_SIZE": "2"}) for r in "01"]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    served, asked = zip(*(json.loads(finish(rank)) for rank in ranks), strict=True)
    for rank, targets in enumerate(served):
        assert targets == [batch["targets"] for batch in batches(recipe(raw), rank=rank, world_size=2)]
    assert set(collections.Counter(asked[0] + asked[1]).values()) == {1}


WORKERS = """
from torch.utils.data import DataLoader
from tokenloom.adapters import BatchDataset
from tokenloom.order.run import Run
plan, planning, parent = Run.plan, threading.Event(), os.getpid()
def slow(*arguments):
    if threading.current_thread() is not threading.main_thread() and os.getpid() == parent and not planning.is_set():
        planning.set()
        time.sleep(1)
    return plan(*arguments)
Run.plan = slow
dataset = BatchDataset(loader)
dataset[0], dataset[1], planning.wait(60)
workers = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120)
print(json.dumps([[batch["targets"].tolist() for batch in source] for source in (workers, loader)]))
"""


def test_workers_may_be_forked_while_steps_are_planned_and_fetched_ahead(s3, tmp_path, small_blocks):
    pytest.importorskip("torch")
    raw = {"files": write_texts(tmp_path / "a.jsonl", 150)}
    copy_to(s3, tmp_path, raw)
    expected = [batch["targets"] for batch in batches(recipe(raw))]
    assert json.loads(finish(start(WORKERS, recipe({"store": s3})))) == [expected, expected]


EXIT = """
loader[0]
print(flush=True), input()
steps = iter(loader)
from tokenloom.batch import prefetch
prefetch.AWAY_SECONDS = 0
next(steps)
time.sleep(0.5)
"""


def test_a_process_can_exit_during_an_outage(s3, relay, tmp_path, small_blocks):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl")})
    process = start(EXIT, recipe({"store": s3}), env=os.environ | {"TOKENLOOM_PATIENCE": "9999"})
    process.stdout.readline()
    relay.mode = "hangs"
    print(file=process.stdin, flush=True)
    finish(process)


@pytest.mark.parametrize("use", ["store", "cache_dir"])
def test_wrong_credentials_and_a_missing_bucket_are_named(s3, tmp_path, monkeypatch, use):
    def keys(url):
        raw = {"files": write_texts(tmp_path / "a.jsonl", 9)}
        return recipe({"store": url}) if use == "store" else recipe(raw, cache_dir=url)

    with pytest.raises(tl.TokenloomError, match="s3://absent: no such bucket"):
        tl.Loader(keys("s3://absent/folder"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    type(filesystem(s3)[0]).clear_instance_cache()
    with pytest.raises(tl.TokenloomError, match=r"access is refused .* Check the credentials"):
        tl.Loader(keys(s3))


@pytest.mark.parametrize("name", ["tokens.npy", "offsets.npy", "shard.json"])
@pytest.mark.parametrize("keep", [0, 140, None])
def test_a_truncated_or_missing_object_is_named(s3, tmp_path, small_blocks, name, keep):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl", 20)})
    system, path = filesystem(objects(s3, name)[0])
    system.rm_file(path) if keep is None else system.pipe_file(path, system.cat_file(path)[:keep])
    with pytest.raises(npy.Damaged, match=name):
        batches(recipe({"store": s3, "isolate": True}))
    assert run("verify", s3) == 1


def test_commands_take_the_url_of_a_store_or_of_a_folder_of_them(s3, tmp_path, capsys):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 20)}
    copy_to(f"{s3}/web", tmp_path, raw)
    copy_to(tmp_path / "web", tmp_path, raw)
    capsys.readouterr()
    shown = []
    for place in (tmp_path / "web", f"{s3}/web", f"{s3}/"):
        assert run("show", place, "--seq-len", 32, "--batch-size", 2, "--json") == 0
        shown.append(capsys.readouterr().out)
        assert run("verify", place) == 0
        assert capsys.readouterr().out.startswith("web: sound")
    assert shown[0] == shown[1] == shown[2]


def test_a_remote_store_and_its_loader_can_be_pickled(s3, tmp_path):
    keys = recipe({"files": write_texts(tmp_path / "a.jsonl", 20)}, cache_dir=s3)
    store, loader = tl.prepare(keys)["a"]["train"], tl.Loader(keys, tensors="numpy")
    assert np.array_equal(pickle.loads(pickle.dumps(store))[3], store[3])
    assert np.array_equal(pickle.loads(pickle.dumps(loader))[1]["targets"], loader[1]["targets"])


def test_downloads_are_counted_and_pruned_but_not_under_a_running_job(s3, tmp_path, monkeypatch, capsys):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl", 20)})
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "machine"))
    process = start("loader.tokenizer\nprint(flush=True), input()", recipe({"store": s3}))
    process.stdout.readline()
    batches(recipe({"store": s3}))
    files = list((tmp_path / "machine" / "downloads").iterdir())
    assert run("cache", "--prune") == 0
    capsys.readouterr()
    assert run("cache", "--json") == 0
    totals = json.loads(capsys.readouterr().out)["totals"]["downloads"]
    assert totals == {"count": len(files), "bytes": sum(file.stat().st_size for file in files)}
    print(file=process.stdin, flush=True)
    finish(process)
    gc.collect()
    assert run("cache", "--prune") == 0
    assert files and not any(file.exists() for file in files)


def serve(server, tmp_path, raw):
    copy_to(tmp_path / "store", tmp_path, raw)
    files = (path for path in (tmp_path / "store").rglob("*") if path.is_file())
    server.files = {path.relative_to(tmp_path).as_posix(): path.read_bytes() for path in files}
    return f"{server.url}/store"


def test_a_store_on_a_web_server_is_served_verified_and_copied(tmp_path, small_blocks):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 120), "holdout": 0.1}
    with web_server.running() as server:
        url = serve(server, tmp_path, raw) + "?token=secret"
        server.before = lambda handler: None if handler.path.endswith("?token=secret") else 403
        assert batches(recipe({"store": url, "layout": "pack"})) == batches(recipe(raw | {"layout": "pack"}))
        assert run("verify", url) == 0
        copy_to(tmp_path / "back", tmp_path, {"store": url})
    assert batches(recipe({"store": str(tmp_path / "back")})) == batches(recipe(raw))


def test_a_web_server_must_send_ranges_and_is_never_written(tmp_path):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 20)}
    with web_server.running() as server:
        url, server.ranges = serve(server, tmp_path, raw), False
        with pytest.raises(tl.TokenloomError, match="supports Range requests"):
            batches(recipe({"store": url}))
        with pytest.raises(tl.TokenloomError, match="can only be read"):
            tl.prepare(recipe(raw, cache_dir=f"{server.url}/cache"))


def test_https_needs_a_trusted_certificate(tmp_path, small_blocks):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    raw, certificate = {"files": write_texts(tmp_path / "a.jsonl", 20)}, web_server.make_certificate(tmp_path)
    with web_server.running(certificate) as server:
        keys = recipe({"store": serve(server, tmp_path, raw)})
        with pytest.raises(tl.TokenloomError, match="certificate is not trusted"):
            tl.Loader(keys)
        trusting = os.environ | {"SSL_CERT_FILE": str(certificate[0])}
        served = finish(start("print(loader[2]['targets'].tolist())", keys, env=trusting))
    assert json.loads(served) == batches(recipe(raw))[2]["targets"]


CONNECTIONS = """
import asyncio, gc
from fsspec.asyn import get_loop, sync
from tokenloom.storage import urls
manifest = loader.cursor.run.files["a"].path / "manifest.json"
async def collect():
    gc.collect()
    await asyncio.sleep(0.2)
gc.disable()
if not (child := os.fork()):
    sync(get_loop(), collect)
    os._exit(0)
os.waitpid(child, 0)
urls.retried = lambda url, attempt: attempt()
manifest.read_bytes()
"""


def test_a_forked_child_leaves_its_parents_connections_working(s3, tmp_path):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl", 20)})
    finish(start(CONNECTIONS, recipe({"store": s3})))
