"""The first batch in the middle of pass 20 of a share of 10 million documents, cropped with probability 0.3.

Each pass is cropped anew, so a seek needs the total of every earlier one. "Cold" has the store and nothing else;
"cached" has the totals from an earlier process. The time runs from making the loader to the batch. Imports and compiled
code are loaded before it starts.
"""

from functools import partial
from typing import Any

from benchmarks import many_documents
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite
from benchmarks.workspace import Workspace

PASS = 20
KEYS = {"layout": "windows", "crop": {"probability": 0.3}, "share": 0.5}


def recipe(workspace: Workspace) -> dict[str, Any]:
    sources = {"many": many_documents.source(workspace, **KEYS), "rest": {"synthetic": 10**12}}
    return workspace.recipe(tokenizer=None, sources=sources, batch_size=256, steps="forever")


def find_step(workspace: Workspace) -> None:
    """Also fills the cache that the trials share."""
    import tokenloom as tl
    from tokenloom.recipe import load_recipe
    from tokenloom.sources.open_run import OpenRun

    run = OpenRun(load_recipe(recipe(workspace)), "train", True, True).order
    number = [stream.name for stream in run.streams].index("many")
    row = run.stretches[0].mix.row_of(number, (2 * PASS + 1) * run.streams[number].size // 2)
    step = row // run.stretches[0].batch_size
    (workspace.shared / "step").write_text(str(step))
    tl.Loader(recipe(workspace), tensors="numpy")[step]


def first_batch(workspace: Workspace, cold: bool) -> Sample:
    import tokenloom as tl

    many_documents.load_kernels(**KEYS)
    step = int((workspace.shared / "step").read_text())
    with Stopwatch() as watch:
        loader = tl.Loader(recipe(workspace) | ({"cache_dir": "cache"} if cold else {}), tensors="numpy")
        loader.seek(step)
        batch = next(iter(loader))
    loader.close()
    return watch.sample(batch.num_targets)


def build(workspace: Workspace) -> Suite:
    setup = [many_documents.write_store, find_step]
    cold, cached = (Contestant(name, partial(first_batch, cold=name == "cold"), setup) for name in ("cold", "cached"))
    return Suite(
        contestants=[cold, cached],
        metrics=[SECONDS, PEAK_MEMORY],
        goals=[
            Goal(f"First batch in pass {PASS}, cold", cold.name, SECONDS, "at most", 15),
            Goal(f"First batch in pass {PASS}, cached", cached.name, SECONDS, "at most", 1),
        ],
    )
