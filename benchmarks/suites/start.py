"""From the launch of a new process to its first batch: a warm cache, numpy tensors, and imports included."""

from functools import partial

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite
from benchmarks.workspace import Workspace


def first_batch(workspace: Workspace, step: int) -> Sample:
    with Stopwatch(since_launch=True) as watch:
        import tokenloom as tl

        loader = tl.Loader(workspace.recipe(steps="forever"), tensors="numpy")
        loader.seek(step)
        batch = next(iter(loader))
    loader.close()
    assert batch.step == step
    return watch.sample(batch["input_ids"].size)


# One untimed start fills the store's cache and numba's.
warm_caches = partial(first_batch, step=0)


def build(workspace: Workspace) -> Suite:
    contestants = [
        Contestant(f"tokenloom at step {step:,}", partial(first_batch, step=step), setup=[warm_caches])
        for step in (0, 1_000_000)
    ]
    goals = [Goal(f"First batch of {each.name}", each.name, SECONDS, "at most", 1.5) for each in contestants]
    return Suite(contestants=contestants, metrics=[SECONDS, PEAK_MEMORY], goals=goals)
