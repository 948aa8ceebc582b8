"""Runs of `prepare` that meet a fault. Each public function runs in a new Python and reports what happened."""

import ctypes
import hashlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import statistics
import sys
from pathlib import Path

from faults.children import fork, without_output

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.sources import lay_out
from tokenloom.storage.local import LocalPath
from tokenloom.store import npy
from tokenloom.store.copy import copy_store

CACHE = Path("cache")
# The innermost of these functions that is running names the stage.
STAGES = {
    "identify": "hashing",
    "_attempt": "shards",
    "assemble": "manifest",
    "_select": "selection",
    "describe": "selection",
    "keep_tokenizer": "tokenizer",
    "publish": "publishing",
    "copy_store": "copying",
}
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}


def _prepare(*flags):
    return without_output(lambda: main(["prepare", "recipe.yaml", *flags]))()


def _prepare_and_copy():
    """What `prepare --out` does, in half the time, since no command line is parsed."""
    copy_store(tl.prepare("recipe.yaml")["text"]["train"]._files, LocalPath(Path("out")))
    return 0


def _set_up(documents=40, shard_bytes=1000):
    """Writes a recipe, and prepares it once: that warms this process, and gives the store to compare with."""
    rng = random.Random(0)
    for name in "ab":
        texts = ["".join(rng.choices("abc ", k=rng.randint(3, 40))) for _ in range(documents)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts + texts[:3]))
    source = {"files": "*.jsonl", "dedupe": True, "holdout": 0.3, "sample": documents, "layout": "pack"}
    keys = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 4, "shard_bytes": shard_bytes}
    Path("recipe.yaml").write_text(json.dumps(keys | {"sources": {"text": source}}))
    assert _prepare("--out", "out") == 0
    return _published()


def _published():
    folders = [CACHE / "shards", CACHE / "stores", CACHE / "tokenizers", Path("out")]
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _clear():
    for folder in (CACHE, "out"):
        shutil.rmtree(folder, ignore_errors=True)


def _shards():
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in CACHE.glob("shards/*/shard.json")}


def _aftermath(whole):
    """What a failed run left, and what the next run makes of it."""
    left, shards = _published(), _shards()
    folders = {os.path.dirname(path) for path in left}
    sound = left == {path: found for path, found in whole.items() if os.path.dirname(path) in folders}
    same = _prepare_and_copy() == 0 and _published() == whole
    return {"left": len(shards), "sound": sound, "same": same, "kept": shards.items() <= _shards().items()}


def _at_call(moment, sent):
    """Prepares, and signals itself at that call to the file system. Prints its stage, or else that of every call."""
    calls, append, stages = itertools.count(), npy.Writer.append, []

    def tick():
        frame = sys._getframe()
        while frame and frame.f_code.co_name not in STAGES:
            frame = frame.f_back
        stages.append(stage := STAGES[frame.f_code.co_name] if frame else "other")
        if next(calls) == moment:
            os.write(1, stage.encode())
            os.kill(os.getpid(), sent)

    def run():
        os.fsync = lambda descriptor: tick()
        npy.Writer.append = lambda writer, piece: (tick(), append(writer, piece))[1]
        sys.addaudithook(lambda event, _: tick() if event in _FILE_EVENTS else None)
        status = _prepare("--out", "out") if sent == signal.SIGINT else _prepare_and_copy()
        if moment is None:
            os.write(1, " ".join(stages).encode())
        return status

    _clear()
    return fork(run)()


def _signalled(sent, count):
    whole = _set_up()
    # Threads make the number of calls vary a little, so the last few are left out.
    stages, rng = _at_call(None, sent)["out"].split()[:-10], random.Random(sent)
    # A short stage gets its turn too.
    middles = {statistics.median_low(n for n, own in enumerate(stages) if own == stage) for stage in stages}
    moments = [*middles, *rng.sample(sorted(set(range(len(stages))) - middles), count - len(middles))]
    return [{"moment": moment} | _at_call(moment, sent) | _aftermath(whole) for moment in moments]


def kills():
    return _signalled(signal.SIGKILL, 100)


def interrupts():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits "ignore"
    return _signalled(signal.SIGINT, 16)


def _limited(size, function):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        return function()

    return fork(run)()


def _batches(**arguments):
    with tl.Loader("recipe.yaml", tensors="numpy", **arguments) as loader:
        return hashlib.sha256(b"".join(batch["targets"].tobytes() for batch in loader)).hexdigest()


def full_disks():
    whole, found = _set_up(documents=150), {}
    sizes = [0, 100, 400, 800, 1100, 2500]
    for size in sizes:
        _clear()
        found[f"prepare {size}"] = _limited(size, _prepare) | _aftermath(whole)
    for size in sizes:
        shutil.rmtree(CACHE / "stores")
        shutil.rmtree("out")
        found[f"select {size}"] = _limited(size, _prepare) | _aftermath(whole)
    for size in sizes:
        shutil.rmtree("out")
        found[f"copy {size}"] = _limited(size, lambda: _prepare("--out", "out")) | _aftermath(whole)
    return found


def full_disks_under_an_index():
    _set_up(documents=150)
    expected, found = _batches(), []
    lay_out._WORTH_KEEPING = 0
    before = set(CACHE.glob("indexes/*"))  # the comparison with the held-out documents

    def made():
        return [str(path) for area in ("indexes", "tmp") for path in CACHE.glob(f"{area}/*") if path not in before]

    for size in (0, 130, 600):
        found.append(_limited(size, lambda: _batches() != expected) | {"left": made()})
    return {"full": found, "same": _batches() == expected, "indexes": len(made())}


def _bound_by_modes(function):
    """Root's capabilities let it write anywhere, so the child gives them up."""

    def run():
        if os.geteuid() == 0:
            header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, none) == 0
        try:
            (CACHE / "probe").touch()
        except PermissionError:
            return function()
        raise AssertionError("the cache can still be written")

    return fork(run)()


def read_only():
    whole, expected = _set_up(), _batches()
    lay_out._WORTH_KEEPING = 0
    paths = [CACHE, *CACHE.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        found = {
            "prepare": _bound_by_modes(_prepare),
            "load": _bound_by_modes(lambda: _batches(prepare=False) != expected),
            "verify": _bound_by_modes(lambda: main(["verify", "recipe.yaml"])),
        }
        Path("c.jsonl").write_text('{"text": "new"}\n')
        found["miss"] = _bound_by_modes(_prepare)
    finally:
        for path in paths:
            path.chmod(0o755)
    return found | {"same": _published() == whole}


def ranks():
    """32 ranks start at once on an empty cache, and each prints its rows of the first step."""
    whole = _set_up()
    lay_out._WORTH_KEEPING = 0
    with tl.Loader("recipe.yaml", tensors="numpy", batch_size=32) as loader:
        expected = loader[0]["input_ids"].tolist()
    shutil.rmtree(CACHE)
    gate, opener = os.pipe()

    def rank(number):
        os.read(gate, 1)
        with tl.Loader("recipe.yaml", tensors="numpy", batch_size=32, rank=number, world_size=32) as loader:
            print(loader[0]["input_ids"][0].tolist())

    waits = [fork(lambda number=number: rank(number)) for number in range(32)]
    os.write(opener, bytes(32))
    outcomes = [wait() for wait in waits]
    return {"ranks": outcomes, "rows": expected, "same": _published() == whole, "tmp": os.listdir(CACHE / "tmp")}
