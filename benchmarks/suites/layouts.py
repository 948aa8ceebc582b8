"""The batches of the `load` suite, with `pack` and with a mix: one core, with the data in the page cache.

The mix has ten sources in `concat`, each a tenth of the corpus, with unequal shares of the targets. `pack` also writes
segment ids, and positions that restart at each document.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.corpus import read_texts, write_texts
from benchmarks.suite import TOKEN_RATE, Goal, Suite
from benchmarks.suites.load import BATCH_SIZE, MEMMAP_LOOP, SEQ_LEN, Arrays, contestant, write_store
from benchmarks.workspace import Workspace

SHARES = (0.3, 0.2, 0.15, 0.1, 0.08, 0.06, 0.05, 0.03, 0.02, 0.01)


def packed(workspace: Workspace) -> dict[str, Any]:
    return {"corpus": {"files": str(workspace.corpus), "layout": "pack"}}


def mixed(workspace: Workspace) -> dict[str, Any]:
    return {
        f"part{number}": {"files": str(workspace.shared / f"part{number}.jsonl"), "share": share}
        for number, share in enumerate(SHARES)
    }


def write_parts(workspace: Workspace) -> None:
    import tokenloom as tl

    for number in range(len(SHARES)):
        texts = islice(read_texts(workspace.corpus), number, None, len(SHARES))
        write_texts(workspace.shared / f"part{number}.jsonl", texts)
    tl.prepare(workspace.recipe(sources=mixed(workspace)))


def from_tokenloom(workspace: Workspace, mix: bool) -> Iterator[Arrays]:
    import tokenloom as tl

    sources = mixed(workspace) if mix else packed(workspace)
    recipe = workspace.recipe(sources=sources, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, steps="forever")
    with tl.Loader(recipe, tensors="numpy") as loader:
        for batch in loader:
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def build(workspace: Workspace) -> Suite:
    ours = [
        contestant("tokenloom with pack", partial(from_tokenloom, mix=False), write_store),
        contestant("tokenloom with 10 sources", partial(from_tokenloom, mix=True), write_parts),
    ]
    goals = [
        Goal(f"{each.name} against the memmap loop", each.name, TOKEN_RATE, "at least", 2, [MEMMAP_LOOP.name])
        for each in ours
    ]
    return Suite(contestants=[*ours, MEMMAP_LOOP], metrics=[TOKEN_RATE], goals=goals, one_core=True)
