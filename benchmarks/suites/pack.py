"""Planning `pack` for 10 million documents in rows of 2048, on one core.

The time runs from making the loader to its first batch, and includes writing the plan to the cache. Imports and
compiled code are loaded before it starts.
"""

from benchmarks import many_documents
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite
from benchmarks.workspace import Workspace


def plan_rows(workspace: Workspace) -> Sample:
    import tokenloom as tl

    many_documents.load_kernels(layout="pack")
    sources = {"many": many_documents.source(workspace, layout="pack")}
    with Stopwatch() as watch:
        batch = tl.Loader(workspace.recipe(tokenizer=None, sources=sources, cache_dir="cache"), tensors="numpy")[0]
    return watch.sample(batch.num_targets)


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", plan_rows, [many_documents.write_store])
    goal = Goal("Planning pack for 10 million documents", ours.name, SECONDS, "at most", 2)
    return Suite(contestants=[ours], metrics=[SECONDS, PEAK_MEMORY], goals=[goal], one_core=True)
