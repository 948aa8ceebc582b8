"""The batches of the `layouts` suite with `pack`, with and without reading two columns of numbers from each."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.corpus import read_texts
from benchmarks.suite import TOKEN_RATE, Goal, Suite
from benchmarks.suites.load import BATCH_SIZE, SEQ_LEN, Arrays, contestant
from benchmarks.workspace import Workspace


def sources(workspace: Workspace) -> dict[str, Any]:
    return {"corpus": {"files": str(workspace.shared / "scored.jsonl"), "keep": ["id", "quality"], "layout": "pack"}}


def write_store(workspace: Workspace) -> None:
    import tokenloom as tl

    with (workspace.shared / "scored.jsonl").open("w") as file:
        for number, text in enumerate(read_texts(workspace.corpus)):
            file.write(json.dumps({"text": text, "id": number, "quality": number % 50 / 10}) + "\n")
    tl.prepare(workspace.recipe(sources=sources(workspace)))


def from_tokenloom(workspace: Workspace, columns: bool) -> Iterator[Arrays]:
    import tokenloom as tl

    recipe = workspace.recipe(sources=sources(workspace), seq_len=SEQ_LEN, batch_size=BATCH_SIZE, steps="forever")
    with tl.Loader(recipe, tensors="numpy") as loader:
        for batch in loader:
            if columns:
                assert len(batch.columns["id"]) == len(batch.columns["quality"])
            yield batch["input_ids"], batch["targets"], batch["position_ids"]


def build(workspace: Workspace) -> Suite:
    ours = contestant("tokenloom with two columns", partial(from_tokenloom, columns=True), write_store)
    plain = contestant("tokenloom with pack alone", partial(from_tokenloom, columns=False), write_store)
    goal = Goal("Two columns against plain pack", ours.name, TOKEN_RATE, "at least", 0.7, [plain.name])
    return Suite(contestants=[ours, plain], metrics=[TOKEN_RATE], goals=[goal], one_core=True)
