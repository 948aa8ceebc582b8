"""A new `select` or `repeat` over 10 million documents, from making the loader to its first batch.

Each document has a random quality from 1 to 5 and one of four topics, so that what stays is scattered: the worst case
for a table of extents. The time includes writing the result to an empty cache. Imports and compiled code are loaded
before it starts.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite
from benchmarks.workspace import Workspace

DOCUMENTS, FILES = 10_000_000, 20
TOPICS = ("maths", "news", "code", "law")
KEYS = {
    "select by a number": {"select": {"quality": {">=": 3}}},
    "select by a text and the length": {"select": {"topic": {"!=": "law"}, "length": {">=": 16}}},
    "repeat the best fifth": {"repeat": {"by": "quality", "times": {5: 3}}},
}


def store_path(workspace: Workspace) -> Path:
    return workspace.lasting / "scored-documents"


def write_store(workspace: Workspace) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tokenloom.cli import main

    if store_path(workspace).exists():
        return
    random = np.random.default_rng(0)
    Path("raw").mkdir()
    count = DOCUMENTS // FILES
    for number in range(FILES):
        ends = np.cumsum(np.append(0, 1 + random.lognormal(3.1, 1, count).astype(np.int64)))
        letters = random.integers(ord("a"), ord("z"), ends[-1], np.uint8)
        texts = pa.Array.from_buffers(pa.large_string(), count, [None, pa.py_buffer(ends), pa.py_buffer(letters)])
        columns = {"text": texts, "quality": random.integers(1, 6, count), "topic": random.choice(TOPICS, count)}
        pq.write_table(pa.table(columns), f"raw/{number:02}.parquet")
    workspace.lasting.mkdir(exist_ok=True)
    keys = ["--tokenizer", "bytes", "--set", "keep=[quality, topic]", "--cache-dir", "cache"]
    assert main(["prepare", "raw", *keys, "--out", str(store_path(workspace))]) == 0
    for folder in ("raw", "cache"):
        shutil.rmtree(folder)


def first_batch(workspace: Workspace, keys: dict[str, Any]) -> Sample:
    import tokenloom as tl

    records = [{"text": "a" * n, "quality": n % 6, "topic": TOPICS[n % 4]} for n in range(1, 99)]
    few = {"records": records, "keep": ["quality", "topic"]} | keys
    small = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 8, "cache_dir": "few", "sources": {"few": few}}
    tl.Loader(small, tensors="numpy")[0]
    sources = {"many": {"store": str(store_path(workspace))} | keys}
    with Stopwatch() as watch:
        batch = tl.Loader(workspace.recipe(tokenizer=None, sources=sources, cache_dir="cache"), tensors="numpy")[0]
    return watch.sample(batch.num_targets)


def build(workspace: Workspace) -> Suite:
    ours = [Contestant(name, partial(first_batch, keys=keys), [write_store], work=name) for name, keys in KEYS.items()]
    goals = [Goal(f"{each.name}: time", each.name, SECONDS, "at most", 3) for each in ours]
    goals += [Goal(f"{each.name}: memory", each.name, PEAK_MEMORY, "at most", 500) for each in ours]
    return Suite(contestants=ours, metrics=[SECONDS, PEAK_MEMORY], goals=goals)
