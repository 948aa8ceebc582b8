"""The batches of the `layouts` suite with `pack`, with and without a weight on each record."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.corpus import read_texts
from benchmarks.suite import TOKEN_RATE, Goal, Suite
from benchmarks.suites.load import BATCH_SIZE, SEQ_LEN, Arrays, contestant
from benchmarks.workspace import Workspace


def sources(workspace: Workspace, weight: str | None) -> dict[str, Any]:
    files = str(workspace.shared / "weighted.jsonl")
    return {"corpus": {"files": files, "fields": {"weight": weight}, "layout": "pack"}}


def write_stores(workspace: Workspace) -> None:
    import tokenloom as tl

    with (workspace.shared / "weighted.jsonl").open("w") as file:
        for number, text in enumerate(read_texts(workspace.corpus)):
            file.write(json.dumps({"text": text, "quality": (1 + number % 50) / 10}) + "\n")
    for weight in ("quality", None):
        tl.prepare(workspace.recipe(sources=sources(workspace, weight)))


def from_tokenloom(workspace: Workspace, weight: str | None) -> Iterator[Arrays]:
    import tokenloom as tl

    keys = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "steps": "forever"}
    with tl.Loader(workspace.recipe(sources=sources(workspace, weight), **keys), tensors="numpy") as loader:
        for batch in loader:
            assert ("loss_weights" in batch) == bool(weight)
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def build(workspace: Workspace) -> Suite:
    ours = contestant("tokenloom with weights", partial(from_tokenloom, weight="quality"), write_stores)
    plain = contestant("tokenloom without weights", partial(from_tokenloom, weight=None), write_stores)
    goal = Goal("Weights against plain pack", ours.name, TOKEN_RATE, "at least", 0.5, [plain.name])
    return Suite(contestants=[ours, plain], metrics=[TOKEN_RATE], goals=[goal], one_core=True)
