"""How much more the slowest rank has to compute than the mean rank, counted in the batches of 8 ranks of 4 x 32,768.

The corpus is in `layout: pack`. A row costs the sum of 24,576 n + n^2 over its documents. Each step takes as long as
its dearest rank: the excess is the sum of those costs over the sum of the means, less 1. Where ranks also wait for each
other after each micro-batch, as with FSDP, the same is summed over the parts of `split`.
"""

from functools import partial

import numpy as np

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

RANKS, ROWS, SEQ_LEN, STEPS = 8, 4, 32_768, 100
EXCESS = {
    parts: counted(f"% over the mean, split({parts})", f"excess {parts}", min, digits=2) for parts in (1, 2, ROWS)
}


def prepare(workspace: Workspace) -> None:
    import tokenloom as tl

    tl.prepare(workspace.recipe())


def excess(workspace: Workspace, assign: str) -> Sample:
    import tokenloom as tl

    sources = {"corpus": {"files": str(workspace.corpus), "layout": "pack"}}
    recipe = workspace.recipe(sources=sources, seq_len=SEQ_LEN, batch_size=RANKS * ROWS, steps=STEPS, assign=assign)
    costs = {parts: np.zeros((STEPS, RANKS, parts)) for parts in EXCESS}
    tokens = 0
    with Stopwatch() as watch:
        for rank in range(RANKS):
            with tl.Loader(recipe, rank=rank, world_size=RANKS, tensors="numpy") as loader:
                for batch in loader:
                    tokens += int(batch.lengths.sum())
                    for parts, table in costs.items():
                        table[batch.step, rank] = [cost(micro["segment_ids"]) for micro in batch.split(parts)]
    figures = {
        f"excess {parts}": 100 * float(table.max(axis=1).sum() / table.mean(axis=1).sum() - 1)
        for parts, table in costs.items()
    }
    return watch.sample(tokens, **figures)


def cost(segment_ids: np.ndarray) -> int:
    lengths = np.concatenate([np.bincount(row)[1:] for row in segment_ids])
    return int((24_576 * lengths + lengths**2).sum())


def build(workspace: Workspace) -> Suite:
    contestants = [Contestant(name, partial(excess, assign=name), [prepare]) for name in ("balanced", "interleave")]
    goal = Goal("Excess of balanced against interleave", "balanced", EXCESS[1], "at most", 0.5, ["interleave"])
    return Suite(contestants=contestants, metrics=list(EXCESS.values()), goals=[goal])
