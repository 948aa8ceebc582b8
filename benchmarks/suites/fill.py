"""How full the rows of 2048 are over one epoch of the corpus, counted in the batches.

A document of n tokens has n - 1 targets. A target is lost if the epoch lacks it.
"""

from functools import partial

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

FILL = counted("% full", "fill", max, digits=3)
LOST = counted("targets lost", "lost", min, digits=0)


def fill(workspace: Workspace, layout: str) -> Sample:
    import tokenloom as tl

    # A batch of one row leaves no empty row at the end.
    recipe = workspace.recipe(batch_size=1, sources={"corpus": {"files": str(workspace.corpus), "layout": layout}})
    store = tl.prepare(recipe)["corpus"]["train"]
    targets = positions = 0
    with tl.Loader(recipe, tensors="numpy") as loader, Stopwatch() as watch:
        for batch in loader:
            targets += int((batch["targets"] != -100).sum())
            positions += batch["targets"].size
    return watch.sample(targets, fill=100 * targets / positions, lost=abs(store.num_tokens - len(store) - targets))


def build(workspace: Workspace) -> Suite:
    pack, windows = (Contestant(layout, partial(fill, layout=layout)) for layout in ("pack", "windows"))
    return Suite(
        contestants=[pack, windows],
        metrics=[FILL, LOST],
        goals=[
            Goal("Fill of pack", pack.name, FILL, "at least", 99.9),
            Goal("Lost by pack", pack.name, LOST, "at most", 0),
        ],
    )
