"""How far a 5% share strays, counted in the targets of the batches. Both sources are the corpus, in rows of 512.

The one with the share is in windows, cropped with probability 0.3. The error is the largest at the end of any step or,
with `bucket`, of any group, in rows of 512 targets.
"""

from functools import partial

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

SHARE, SEQ_LEN, STEPS = 0.05, 512, 64 * 100
ERROR = counted("rows off", "error", min, digits=3)
REACHED = counted("% reached", "reached", max, digits=4)


def largest_error(workspace: Workspace, bucket: int | None) -> Sample:
    import tokenloom as tl

    files = {"files": str(workspace.corpus)}
    sources = {"rest": files, "small": files | {"layout": "windows", "crop": {"probability": 0.3}, "share": SHARE}}
    recipe = workspace.recipe(sources=sources, seq_len=SEQ_LEN, batch_size=16, steps=STEPS, bucket=bucket)
    small, total, error = 0, 0, 0.0
    with tl.Loader(recipe, tensors="numpy") as loader, Stopwatch() as watch:
        for batch in loader:
            targets = (batch["targets"] != -100).sum(axis=1).tolist()
            small += sum(count for count, name in zip(targets, batch.sources, strict=True) if name == "small")
            total += sum(targets)
            if (batch.step + 1) % (bucket or 1) == 0:
                error = max(error, abs(small - SHARE * total))
    return watch.sample(total, error=error / SEQ_LEN, reached=100 * small / total)


def build(workspace: Workspace) -> Suite:
    contestants = [
        Contestant("tokenloom", partial(largest_error, bucket=None)),
        Contestant("tokenloom with bucket: 64", partial(largest_error, bucket=64)),
    ]
    goals = [Goal(f"Share error of {each.name}", each.name, ERROR, "at most", 1) for each in contestants]
    return Suite(contestants=contestants, metrics=[ERROR, REACHED], goals=goals)
