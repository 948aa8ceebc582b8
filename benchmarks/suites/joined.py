"""The batches of the `load` suite from eight stores that are joined, and from the same documents as one store."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.corpus import read_texts
from benchmarks.suite import TOKEN_RATE, Goal, Suite
from benchmarks.suites.load import BATCH_SIZE, SEQ_LEN, Arrays, contestant
from benchmarks.workspace import Workspace

STORES = 8


def parts(workspace: Workspace) -> list[str]:
    return [str(workspace.shared / f"part-{number}") for number in range(STORES)]


def write_stores(workspace: Workspace) -> None:
    import tokenloom as tl
    from tokenloom.storage.locate import locate
    from tokenloom.store.copy import copy_store

    def freeze(source: dict[str, object], place: str) -> None:
        copy_store(tl.prepare(workspace.recipe(sources={"corpus": source}))["corpus"]["train"]._files, locate(place))

    texts = list(read_texts(workspace.corpus))
    for number, place in enumerate(parts(workspace)):
        file = workspace.shared / f"part-{number}.jsonl"
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[number::STORES]))
        freeze({"files": str(file)}, place)
    freeze({"store": parts(workspace)}, str(workspace.shared / "whole"))


def from_tokenloom(workspace: Workspace, joined: bool) -> Iterator[Arrays]:
    import tokenloom as tl

    sources = {"corpus": {"store": parts(workspace) if joined else str(workspace.shared / "whole")}}
    recipe = workspace.recipe(sources=sources, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, steps="forever")
    with tl.Loader(recipe, tensors="numpy") as loader:
        for batch in loader:
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def build(workspace: Workspace) -> Suite:
    ours = contestant("tokenloom with eight stores", partial(from_tokenloom, joined=True), write_stores)
    plain = contestant("tokenloom with one store", partial(from_tokenloom, joined=False), write_stores)
    goal = Goal("Joined stores against one", ours.name, TOKEN_RATE, "at least", 0.9, [plain.name])
    return Suite(contestants=[ours, plain], metrics=[TOKEN_RATE], goals=[goal], one_core=True)
