"""From the launch of a new process to its first batch, for 20,000 shards under `ulimit -n 256`, imports included.

The shards are opened as a `store`, and as a hit in the cache for the 20,000 files that they were made from. "In the
loader" is the part from making the loader to its first batch.
"""

import os
import resource
import shutil
import time
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

SHARDS, SHARD_BYTES = 20_000, 1024
IN_LOADER = counted("s in the loader", "loader", min, digits=2)


def recipe(workspace: Workspace, key: str) -> dict[str, Any]:
    sources = {"many": {key: str(workspace.shared / key)}}
    return workspace.recipe(tokenizer="bytes", shard_bytes=SHARD_BYTES, sources=sources)


def write_shards(workspace: Workspace) -> None:
    import tokenloom as tl

    (workspace.shared / "files").mkdir()
    for number in range(SHARDS):
        (workspace.shared / "files" / f"{number:05}.txt").write_text(f"{number:05} " * (SHARD_BYTES // 5))
    os.environ["TOKENLOOM_WORKERS"] = "1"
    with mock.patch.object(os, "fsync", lambda descriptor: None):  # nothing here needs to survive a power cut
        folder = tl.prepare(recipe(workspace, "files"))["many"]["train"]._files
    assert len(folder.manifest.shards) == SHARDS
    # As `prepare --out` lays it out, without the time of a copy.
    shutil.copytree(folder.path.as_path(), workspace.shared / "store")
    for part in ("shards", "tokenizers"):
        shutil.copytree(folder.root.as_path() / part, workspace.shared / "store" / part, copy_function=os.link)


def first_batch(workspace: Workspace, key: str) -> Sample:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with Stopwatch(since_launch=True) as watch:
        from tokenloom import Loader

        began = time.monotonic()
        loader = Loader(recipe(workspace, key), tensors="numpy", prepare=False)
        batch = next(iter(loader))
        seconds = time.monotonic() - began
    loader.close()
    return watch.sample(batch["input_ids"].size, loader=seconds)


# One untimed start fills numba's cache and the memo of the files' hashes.
warm_caches = partial(first_batch, key="files")


def build(workspace: Workspace) -> Suite:
    store, files = (
        Contestant(name, partial(first_batch, key=key), [write_shards, warm_caches])
        for name, key in (("a store", "store"), ("its files", "files"))
    )
    return Suite(
        contestants=[store, files],
        metrics=[SECONDS, IN_LOADER, PEAK_MEMORY],
        goals=[Goal("First batch of a store of 20,000 shards", store.name, SECONDS, "at most", 2)],
    )
