"""What one epoch fetches of a remote store of 1 GB, counted at each read of each rank, for each byte that is used.

A machine is a new cache, and its ranks are processes that run at the same time. Eight machines run one after another,
with steps of 256 rows. With `shuffle: blocks` each takes every eighth row, and so needs nearly every block. A block is
fetched twice where two windows of the order share it and it has left the cache in between.
"""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from shutil import rmtree
from typing import Any
from unittest import mock

from benchmarks import many_tokens
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.suites.remote import STORE, upload_store, with_server
from benchmarks.workspace import Workspace

FETCHED = counted("MB fetched", "megabytes", min, digits=0)
TIMES = counted("bytes for each byte used", "times", min, digits=2)
TWICE = counted("blocks fetched twice", "twice", min, digits=0)
READS = counted("ranged requests", "reads", min, digits=0)


def run_rank(recipe: dict[str, Any], world_size: int, rank: int) -> tuple[int, list[tuple[str, int, int]]]:
    """Its tokens, and the ranges that it read."""
    from tokenloom import Loader
    from tokenloom.storage.remote import Url

    read, ranges = Url.read, []

    def counting(url: Url, start: int, stop: int) -> bytes:
        ranges.append((url.text, start, stop))
        return read(url, start, stop)

    with (
        mock.patch.object(Url, "read", counting),
        Loader(recipe, rank=rank, world_size=world_size, tensors="numpy") as loader,
    ):
        return sum(batch["input_ids"].size for batch in loader), ranges


def count(workspace: Workspace, machines: int, ranks: int, **keys: Any) -> Sample:
    from tokenloom.store.npy import BLOCK

    recipe = many_tokens.recipe(STORE, **keys)
    tokens = size = twice = reads = 0
    with Stopwatch() as watch, ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        for first in range(0, machines * ranks, ranks):
            blocks: Counter[tuple[str, int]] = Counter()
            for served, ranges in pool.map(partial(run_rank, recipe, machines * ranks), range(first, first + ranks)):
                tokens, reads = tokens + served, reads + len(ranges)
                size += sum(stop - start for _, start, stop in ranges)
                blocks.update((url, at) for url, start, stop in ranges for at in range(start, stop, BLOCK))
            twice += blocks.total() - len(blocks)
            rmtree(Path(recipe["cache_dir"]) / "downloads")
    return watch.sample(tokens, megabytes=size / 1e6, times=size / (2 * many_tokens.TOKENS), twice=twice, reads=reads)


def build(workspace: Workspace) -> Suite:
    eight = {"machines": 8, "ranks": 1, "batch_size": 256}
    cases = {
        "lanes, 8 machines of 1 rank": {"shuffle": "lanes", **eight},
        "blocks, 8 machines of 1 rank": {"shuffle": "blocks", **eight},
        "blocks, 1 machine of 2 ranks": {"shuffle": "blocks", "machines": 1, "ranks": 2},
        "blocks, 1 machine of 1 rank, with room for half": {
            "shuffle": "blocks",
            "machines": 1,
            "ranks": 1,
            "download_bytes": 512 << 20,
        },
    }
    setup = [many_tokens.write, upload_store]
    contestants = [Contestant(name, partial(count, **keys), setup) for name, keys in cases.items()]
    goals = [
        Goal("Bytes fetched for each byte used, with lanes on 8 machines", contestants[0].name, TIMES, "at most", 1.3),
        *(Goal(f"Fetched twice with {each.name}", each.name, TWICE, "at most", 0) for each in contestants),
    ]
    return with_server(Suite(contestants=contestants, metrics=[FETCHED, TIMES, TWICE, READS], goals=goals))
