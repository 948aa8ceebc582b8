"""The first batch of a huge mix: 100 synthetic sources, 10 trillion tokens, 1024 x 4096 a step, one rank of 128.

The sources differ in size and in share. The time runs from the launch of a new process, imports included. "In the
loader" is the part from making the loader to its first batch.
"""

import time
from functools import partial

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

# They add up to 10**13 tokens and to a share of 1.
SOURCES = {
    f"s{number:02}": {"synthetic": (2 * number + 1) * 10**9, "share": (5050 + 100 * number) / 10**6}
    for number in range(100)
}
IN_LOADER = counted("s in the loader", "loader", min, digits=2)


def first_batch(workspace: Workspace, step: int) -> Sample:
    recipe = workspace.recipe(tokenizer=None, sources=SOURCES, seq_len=4096, batch_size=1024, steps="forever")
    with Stopwatch(since_launch=True) as watch:
        from tokenloom import Loader

        began = time.monotonic()
        loader = Loader(recipe, rank=5, world_size=128, tensors="numpy")
        loader.seek(step)
        batch = next(iter(loader))
        seconds = time.monotonic() - began
    loader.close()
    assert batch.step == step
    return watch.sample(batch["input_ids"].size, loader=seconds)


# One untimed start fills numba's cache.
warm_cache = partial(first_batch, step=1_000_000)


def build(workspace: Workspace) -> Suite:
    late, early = (
        Contestant(f"step {step:,}", partial(first_batch, step=step), [warm_cache]) for step in (1_000_000, 0)
    )
    return Suite(
        contestants=[late, early],
        metrics=[SECONDS, IN_LOADER, PEAK_MEMORY],
        goals=[
            Goal("Time at step 1,000,000 against step 0", late.name, SECONDS, "at most", 2, [early.name]),
            Goal("Memory at step 1,000,000", late.name, PEAK_MEMORY, "at most", 400),
        ],
    )
