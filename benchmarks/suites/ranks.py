"""The time of a step of 16 rows of 2048 on one rank, as ranks are added. One core, with the data in the page cache.

The sources are the ten of the `layouts` suite. In the last two contestants the smallest of them is packed, so that its
rows differ in their targets and each rank has to measure all of them.
"""

from functools import partial
from itertools import islice

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, Contestant, Goal, Metric, Suite
from benchmarks.suites.layouts import mixed, write_parts
from benchmarks.workspace import Workspace

ROWS, SEQ_LEN, WARM_UP, STEPS = 16, 2048, 1000, 4096
STEP_TIME = Metric("µs a step", lambda _, sample: sample.seconds / STEPS * 1e6, min)


def steps(workspace: Workspace, ranks: int, packed: bool) -> Sample:
    import tokenloom as tl

    sources = mixed(workspace)
    if packed:
        sources["part9"]["layout"] = "pack"
    recipe = workspace.recipe(sources=sources, seq_len=SEQ_LEN, batch_size=ROWS * ranks, steps="forever")
    with tl.Loader(recipe, rank=5, world_size=ranks, tensors="numpy") as loader:
        batches = iter(loader)
        sum(1 for _ in islice(batches, WARM_UP))
        with Stopwatch() as watch:
            tokens = sum(batch["input_ids"].size for batch in islice(batches, STEPS))
    return watch.sample(tokens)


def build(workspace: Workspace) -> Suite:
    few, _, many, *_ = contestants = [
        Contestant(
            f"{ranks:,} ranks{', one packed' if packed else ''}",
            partial(steps, ranks=ranks, packed=packed),
            [write_parts],
        )
        for ranks, packed in ((8, False), (128, False), (1024, False), (8, True), (1024, True))
    ]
    return Suite(
        contestants=contestants,
        metrics=[STEP_TIME, PEAK_MEMORY],
        goals=[Goal("A rank of 1,024 against a rank of 8", many.name, STEP_TIME, "at most", 4, [few.name])],
        one_core=True,
    )
