"""The bytes that machines need of a remote store for each byte that they use, worked out from the order alone.

The sources have 4.3 billion 2-byte tokens in all, in rows of 2,048, and the run is one pass. There is one source, or
there are ten of sizes 1 to 10, each with a share that matches. A machine is one rank, and needs once each block of
256 KiB that one of its rows reads. Nothing is fetched: the suite `traffic` does that.
"""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

TOKENS, SEQ_LEN, BLOCK_TOKENS = 1 << 32, 2048, 1 << 17
JOBS = [(256, 8), (240, 6), (1024, 32), (4096, 128), (4096, 512)]
RATIOS = {job: counted(f"times, {job[0]:,} rows on {job[1]}", str(job), min, digits=2) for job in JOBS}


def needed(sizes: list[int], rows: int, machines: int, keys: dict[str, Any]) -> float:
    import tokenloom as tl
    from tokenloom.arrays import groups

    shares = [size / sum(sizes) for size in sizes]
    sources = {str(at): {"synthetic": int(TOKENS * share), "share": share} for at, share in enumerate(shares)}
    recipe = {"seq_len": SEQ_LEN, "batch_size": rows, "steps": TOKENS // SEQ_LEN // rows, "sources": sources} | keys
    loader = tl.Loader(recipe, rank=0, world_size=machines, tensors="numpy")
    run = loader.cursor.run.order
    is_needed = np.zeros((len(sizes), machines, int(TOKENS * max(shares)) // BLOCK_TOKENS + 2), bool)
    step = 0
    while step < run.steps:
        steps = run.plan(step, 1 << 16)
        seats = loader.cursor.builder.assignment.seats(steps)
        seated = steps.rows[(seats + rows * np.arange(len(seats))[:, None, None]).reshape(-1)]
        owners = np.arange(len(seated)) % rows // (rows // machines)
        for source, at in groups(seated.source):
            spans = run.layouts[source].spans(seated.passes[at], seated.row[at])
            for position in (spans.start, spans.start + spans.count):
                is_needed[source, owners[at][spans.row], position // BLOCK_TOKENS] = True
        step = steps.end
    return is_needed.sum() * BLOCK_TOKENS / (run.steps * rows * SEQ_LEN)


def count(workspace: Workspace, sizes: list[int], **keys: Any) -> Sample:
    with Stopwatch() as watch:
        figures = {str(job): float(needed(sizes, *job, keys)) for job in JOBS}
    return watch.sample(TOKENS, **figures)


def build(workspace: Workspace) -> Suite:
    cases = {
        "lanes, 1 source": {"shuffle": "lanes", "sizes": [1]},
        "lanes, 10 sources": {"shuffle": "lanes", "sizes": list(range(1, 11))},
        "blocks with nearby, 1 source": {"shuffle": "blocks", "assign": "nearby", "sizes": [1]},
        "blocks, 1 source": {"shuffle": "blocks", "sizes": [1]},
    }
    return Suite(
        contestants=[Contestant(name, partial(count, **keys)) for name, keys in cases.items()],
        metrics=list(RATIOS.values()),
        goals=[Goal("Ten sources on 8 machines", "lanes, 10 sources", RATIOS[256, 8], "at most", 1.3)],
    )
