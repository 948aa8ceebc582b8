"""Padding over one epoch of GSM8K's test set in `windows`, empty rows included, counted in the batches.

A document is the question, a newline and the answer, in GPT-2's tokens. Batches are 16 x 512. `bucket: 1` pads each
shuffled batch to its longest row, as a collator does. Without `bucket` every row is 512 wide.
"""

from functools import partial

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

FILE = "gsm8k_test.jsonl"
PADDING = counted("% padding", "padding", min, digits=2)


def padding(workspace: Workspace, bucket: int | None) -> Sample:
    import tokenloom as tl

    source = {"files": str(workspace.data / FILE), "fields": {"text": "{question}\n{answer}"}, "layout": "windows"}
    recipe = workspace.recipe(sources={"gsm8k": source}, seq_len=512, batch_size=16, bucket=bucket)
    inputs = positions = 0
    with tl.Loader(recipe, tensors="numpy") as loader, Stopwatch() as watch:
        for batch in loader:
            inputs += int((batch["segment_ids"] != 0).sum())
            positions += batch["segment_ids"].size
    return watch.sample(inputs, padding=100 * (1 - inputs / positions))


def build(workspace: Workspace) -> Suite:
    names = {64: "bucket: 64", 1: "bucket: 1", None: "no bucket"}
    contestants = [Contestant(name, partial(padding, bucket=bucket)) for bucket, name in names.items()]
    found = workspace.data is not None and (workspace.data / FILE).is_file()
    return Suite(
        contestants=contestants,
        metrics=[PADDING],
        goals=[Goal("Padding with bucket: 64", names[64], PADDING, "at most", 7)],
        skipped=None if found else f"it needs {FILE}. Name the folder that has it with --data, or DATA= for make.",
    )
