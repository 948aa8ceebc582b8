"""The batches of the `layouts` suite with `pack`: alone, with their source ids and seeds, and through a transform.

The transform changes nothing, so it shows what the loader adds: the thread, and the check for changed targets.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.suite import TOKEN_RATE, Suite
from benchmarks.suites.layouts import packed
from benchmarks.suites.load import BATCH_SIZE, SEQ_LEN, Arrays, contestant, write_store
from benchmarks.workspace import Workspace


def from_tokenloom(workspace: Workspace, seeds: bool = False, transform: bool = False) -> Iterator[Arrays]:
    import tokenloom as tl

    recipe = workspace.recipe(sources=packed(workspace), seq_len=SEQ_LEN, batch_size=BATCH_SIZE, steps="forever")
    with tl.Loader(recipe, tensors="numpy", transform=(lambda batch: batch) if transform else None) as loader:
        for batch in loader:
            if seeds:
                assert len(batch.source_ids) == len(batch.seeds)
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def build(workspace: Workspace) -> Suite:
    contestants = [
        contestant("tokenloom with pack alone", from_tokenloom, write_store),
        contestant("tokenloom with source ids and seeds", partial(from_tokenloom, seeds=True), write_store),
        contestant("tokenloom with a transform", partial(from_tokenloom, transform=True), write_store),
    ]
    return Suite(contestants=contestants, metrics=[TOKEN_RATE], goals=[], one_core=True)
