"""Stores and caches on a real S3 server."""

import collections
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tokenloom as tl
from tokenloom import urls
from tokenloom.cli import main
from tokenloom.order import stream
from tokenloom.store import npy
from tokenloom.store.remote import Url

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
    system, path = urls.filesystem(url)
    data = bytearray(system.cat_file(path))
    data[at] ^= 1
    system.pipe_file(path, bytes(data))


def objects(url, name):
    system, path = urls.filesystem(url)
    return [f"s3://{found}" for found in system.find(path) if found.endswith(name)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Rows then cross blocks all the time."""
    monkeypatch.setattr(npy, "BLOCK", SMALL_BLOCK)


@pytest.fixture
def fetched(monkeypatch):
    """How often each block of tokens was received."""
    counts, read = collections.Counter(), Url.read

    def counting(self, start, stop, check=None):
        data = read(self, start, stop, check)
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
    assert tl.Loader(recipe({"store": s3}))[1].segments == tl.Loader(recipe(raw))[1].segments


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
        system, path = urls.filesystem(url)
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
    monkeypatch.setattr(stream, "BLOCK_TOKENS", 1024)
    monkeypatch.setattr(stream, "BLOCKS_AT_ONCE", 4)
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl")})
    keys = recipe({"store": s3}, shuffle="blocks")
    total = sum(-(-shard.tokens // SMALL_BLOCK) for shard in tl.prepare(keys)["a"]["train"]._folder.manifest.shards)
    tl.Loader(keys)[0]
    assert 0 < len(fetched) <= 12 < total / 10
    ranks = [threading.Thread(target=batches, args=[keys], kwargs={"rank": r, "world_size": 3}) for r in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert len(fetched) == total
    assert set(fetched.values()) == {1}


def test_blocks_are_fetched_before_their_step(s3, tmp_path, small_blocks, fetched):
    copy_to(s3, tmp_path, {"files": write_texts(tmp_path / "a.jsonl", 100)})
    with tl.Loader(recipe({"store": s3})) as loader:
        total = sum(-(-shard.tokens // SMALL_BLOCK) for shard in loader._maker.members.folders["a"].manifest.shards)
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


@pytest.mark.parametrize("mode", ["drops", "hangs"])
def test_an_outage_ends_in_an_error_and_no_row_is_skipped(s3, s3_port, tmp_path, monkeypatch, small_blocks, mode):
    raw = {"files": write_texts(tmp_path / "a.jsonl", 100)}
    copy_to(s3, tmp_path, raw)
    relay = Relay(s3_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.listener.getsockname()[1]}")
    type(urls.filesystem(s3)[0]).clear_instance_cache()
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
    relay.listener.close()
    assert [batch["targets"].tolist() for batch in served] == [batch["targets"] for batch in batches(recipe(raw))]
