"""Spoils one file of a frozen store at a time, and uses the store. Runs in a new Python, since a fault could crash it.

FUZZ_SEED and FUZZ_CASES choose other cases, and more of them.
"""

import contextlib
import faulthandler
import io
import json
import os
import random
import resource
import shutil
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
from faults import mutations
from promises import freeze, observed

import tokenloom as tl
from tokenloom.storage.local import LocalPath
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.verify import Verifier

FIXTURE = freeze.HERE / "fixtures" / freeze.current()
RUNS = json.loads((FIXTURE / "runs.json").read_bytes())
SEED, CASES = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_CASES", 300))


def _content(path):
    return json.loads(path.read_bytes())["content"]


def _raw_bytes(rng, store):
    path = rng.choice(sorted(path for path in store.rglob("*") if path.is_file()))
    data, how = mutations.of_bytes(rng, path.read_bytes())
    return {path: data}, f"{path}: {how}"


def _manifest(rng, store):
    content, how = mutations.of_json(rng, _content(store / "manifest.json"))
    return {store / "manifest.json": seal(content)[0]}, f"{store}/manifest.json: {how}"


def _agreeing_manifest(rng, store):
    """A count of a shard changes, and those of its splits with it."""
    content, count = _content(store / "manifest.json"), rng.choice(["documents", "tokens"])
    change = rng.choice([-1, 1, 40, 1 << 33, 1 << 58])
    for counted in (rng.choice(content["shards"]), *content["splits"].values()):
        counted[count] += change
    return {store / "manifest.json": seal(content)[0]}, f"{store}/manifest.json: {count} + {change}"


def _shard_json(rng, store):
    manifest = _content(store / "manifest.json")
    entry = rng.choice(manifest["shards"])
    path = store / "shards" / entry["name"] / "shard.json"
    content, how = mutations.of_json(rng, _content(path))
    data, entry["checksum"] = seal(content)
    return {path: data, store / "manifest.json": seal(manifest)[0]}, f"{path}: {how}"


def _array(rng, store):
    paths = sorted(path for path in store.rglob("*.npy") if b"'<i8'" in path.read_bytes()[: npy.HEADER])
    path = rng.choice([path for path in paths if path.stat().st_size > npy.HEADER])
    array, how = mutations.of_array(rng, np.load(path))
    return {path: npy.header(array.dtype, array.shape) + array.tobytes()}, f"{path}: {how}"


def _serve(run):
    with observed.loader(run) as loader:
        steps = len(loader)
        for step in sorted({*range(min(steps, 3)), steps // 2, steps - 1}):
            batch = loader[step]
            for key, value in batch.items():
                if key.endswith("input_ids"):
                    assert value.min() >= 0 and value.max() < 1 << 16, "ids from outside the tokens"
            assert batch.num_targets >= 0, "a negative number of targets"
            _ = batch.segments, batch.lengths, "target" in batch or batch.num_bytes
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        _ = loader.labels, loader.tokenizer


def _read(run):
    for splits in tl.prepare(run["recipe"]).values():
        for store in splits.values():
            _ = repr(store), store.bytes_per_token, store[0], store[-1], store.origin(-1), list(store.left_out())
            assert all(len(ids) for ids in store), "an empty document"


def stores():
    shutil.copytree(FIXTURE / "stores", "stores")
    for run in RUNS.values():
        _serve(run)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (2 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20,) * 2)
    outcomes, failures = Counter(), []
    for case in range(CASES):
        rng = random.Random(f"{SEED} {case}")
        name = rng.choice([*RUNS, "choices"])
        store = Path("stores", rng.choice(list(RUNS[name]["recipe"]["sources"])))
        spoil = rng.choice([_raw_bytes, _agreeing_manifest, *[_manifest, _shard_json] * 2, *[_array] * 4])
        files, how = spoil(rng, store)
        print(label := f"case {case}, {name}, {how}", flush=True)
        faulthandler.dump_traceback_later(60, exit=True)
        before = {path: path.read_bytes() for path in files}
        _replace(files)
        for use in (_serve, _read, lambda run, store=store: Verifier().standalone(LocalPath(store))):
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    use(RUNS[name])
                outcomes["served"] += use is _serve
            except tl.TokenloomError:
                outcomes["refused"] += use is _serve
            except Exception as error:
                at = [frame for frame in traceback.extract_tb(error.__traceback__) if "packages" not in frame.filename]
                failures.append(f"{Path(at[-1].filename).name}:{at[-1].lineno} {error!r:.90} <- {label}")
        _replace(before)
        shutil.rmtree("cache/indexes", ignore_errors=True)
    faulthandler.cancel_dump_traceback_later()
    return {"failures": failures, **outcomes}


def _replace(files):
    """As new files: cutting one that is still mapped would kill this process."""
    for path, data in files.items():
        path.unlink()
        path.write_bytes(data)
