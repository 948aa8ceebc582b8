"""Batches of 32 x 2048 from 1 GB of local uint16 tokens that are not in the page cache, on one core.

Each trial first drops the pages of its own files with `posix_fadvise`, and then serves an eighth of an epoch. The
disk and its read-ahead decide much of the result, and a virtual machine's host may still cache the files.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks import many_tokens
from benchmarks.many_tokens import BATCH_SIZE, SEQ_LEN, TOKENS
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import TOKEN_RATE, Contestant, Goal, Suite, counted
from benchmarks.suites.load import Arrays, memmap_loop
from benchmarks.workspace import Workspace

STEPS = TOKENS // (BATCH_SIZE * SEQ_LEN) // 8
READ = counted("MB read from disk", "read", min, digits=0)


def drop_pages(path: Path) -> None:
    for file in path.rglob("*.npy") if path.is_dir() else [path]:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # pages that are not written yet would stay
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_cold(serve: Callable[[Workspace], Iterator[Arrays]], workspace: Workspace) -> Sample:
    np.empty(16 << 20, np.uint8)  # see the suite `load`
    batches, before = serve(workspace), psutil.Process().io_counters().read_bytes
    with Stopwatch() as watch:
        tokens = sum(inputs.size for inputs, _, _ in islice(batches, STEPS))
    return watch.sample(tokens, read=(psutil.Process().io_counters().read_bytes - before) / 1e6)


def from_tokenloom(workspace: Workspace, shuffle: bool | str) -> Iterator[Arrays]:
    import tokenloom as tl

    recipe = many_tokens.recipe(many_tokens.store_path(workspace), shuffle=shuffle)
    # Loads the kernels from another loader, whose maps are gone before the pages are dropped.
    tl.Loader(recipe | {"sources": {"few": {"records": ["a" * 9999]}}, "tokenizer": "bytes"}, tensors="numpy")[0]
    drop_pages(many_tokens.store_path(workspace))
    loader = tl.Loader(recipe, tensors="numpy")
    return ((batch["input_ids"], batch["targets"], batch["position_ids"]) for batch in loader)


def from_memmap_loop(workspace: Workspace) -> Iterator[Arrays]:
    drop_pages(many_tokens.bare_path(workspace))
    return memmap_loop(np.asarray(np.memmap(many_tokens.bare_path(workspace), np.uint16, "r")))


def build(workspace: Workspace) -> Suite:
    ways = {
        "tokenloom, shuffle: blocks": partial(from_tokenloom, shuffle="blocks"),
        "tokenloom, shuffle: true": partial(from_tokenloom, shuffle=True),
        "nanoGPT-style memmap loop": from_memmap_loop,
    }
    *ours, loop = contestants = [
        Contestant(name, partial(time_cold, way), [many_tokens.write]) for name, way in ways.items()
    ]
    return Suite(
        contestants=contestants,
        metrics=[TOKEN_RATE, READ],
        goals=[
            Goal(f"{each.name} against the loop", each.name, TOKEN_RATE, "at least", 1, [loop.name]) for each in ours
        ],
        one_core=True,
        skipped=None if hasattr(os, "posix_fadvise") else "this system cannot drop a file from the page cache",
    )
