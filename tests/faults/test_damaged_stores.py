"""A store cannot lead outside its folder, and damage to one is named and can be repaired."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from faults.fuzzing import FIXTURE, RUNS
from promises import observed

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.store.checksummed_json import seal

PARTS = [
    "manifest.json",
    "extents-0.npy",
    "shards",
    "shards/*",
    "shards/*/tokens.npy",
    "shards/*/mask.npy",
    "shards/*/shard.json",
    "tokenizers",
    "tokenizers/*/token_bytes.npy",
    "tokenizers/*/files",
    "tokenizers/*/files/tokenizer.json",
]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "fixture"))
    Path("stored.yaml").write_text(json.dumps(RUNS["chat"]["recipe"]))
    return Path("stores/chat").resolve()


def served(run=RUNS["chat"]):
    with observed.loader(run) as loader:
        return [observed.of_batch(batch) for batch in loader]


def rewrite(store, edit):
    manifest = json.loads((store / "manifest.json").read_bytes())["content"]
    edit(manifest)
    (store / "manifest.json").write_bytes(seal(manifest)[0])


@pytest.mark.parametrize("part", PARTS)
def test_a_link_that_leaves_the_store_is_refused(store, tmp_path, part, capsys):
    path = next(store.glob(part))
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    with pytest.raises(tl.TokenloomError, match=f"{path.name}: is a link that leads outside"):
        served()
    assert main(["verify", "stored.yaml"]) == main(["prepare", "stored.yaml", "--out", "copy"]) == 2
    assert capsys.readouterr().err.count("leads outside") == 2
    assert not Path("copy").exists()


def test_links_to_a_store_and_within_it_are_followed(store, tmp_path):
    expected, tokens = served(), next(store.glob("shards/*/tokens.npy"))
    tokens.rename(store / "moved.npy")
    tokens.symlink_to("../../moved.npy")
    store.symlink_to(store.rename(tmp_path / "elsewhere"))
    assert served() == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_in_a_store_is_refused_and_not_waited_for(store):
    (path := next(store.glob("shards/*/offsets.npy"))).unlink()
    os.mkfifo(path)
    with pytest.raises(tl.TokenloomError, match="not a regular file"):
        served()


@pytest.mark.parametrize("name", ["../raw", "/absent", "a/b", "..", "a\\b", "", "x\n", "0" * 32 + "-0/.."])
@pytest.mark.parametrize("place", ["shard", "tokenizer", "file"])
def test_no_name_in_a_manifest_is_a_path(store, place, name):
    edits = {
        "shard": lambda manifest: manifest["shards"][0].update(name=name),
        "tokenizer": lambda manifest: manifest["tokenizer"].update(fingerprint=name),
        "file": lambda manifest: manifest["tokenizer"]["files"].update({name: "0" * 32}),
    }
    rewrite(store, edits[place])
    with pytest.raises(tl.TokenloomError, match=r"manifest\.json: it cannot be parsed"):
        served()


def test_counts_that_no_file_bears_out_are_refused_before_an_index_is_built(store, cache):
    def inflate(manifest):
        manifest["shards"][0]["documents"] += 1 << 22
        manifest["shards"][0]["tokens"] += 1 << 23

    rewrite(store, inflate)
    with pytest.raises(tl.TokenloomError, match=r"offsets\.npy: it has .* bytes and should have"):
        served()
    assert not (cache / "indexes").exists()


def test_a_mask_whose_runs_do_not_add_up_is_refused(store):
    np.load(next(store.glob("shards/*/mask.npy")), mmap_mode="r+")[5, 2] -= 1000
    with pytest.raises(tl.TokenloomError, match=r"mask\.npy: its runs do not add up"):
        served()


@pytest.mark.parametrize(
    "part", ["shards/*/tokens.npy", "shards/*/mask.npy", "stores/*/extents-0.npy", "stores/*/manifest.json"]
)
def test_a_truncated_file_is_named_and_repair_brings_back_the_same_batches(cache, part):
    run = RUNS["chat"] | {"recipe": RUNS["chat"]["recipe"] | json.loads(Path("chat.yaml").read_bytes())}
    expected, path = served(run), next(cache.glob(part))
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(tl.TokenloomError, match=f"{path.name}: .*--repair"):
        served(run)
    assert main(["verify", "chat.yaml", "--repair"]) == 0
    assert served(run) == expected
