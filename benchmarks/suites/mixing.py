"""How evenly each shuffle spreads the languages of a corpus that is sorted by language over its steps.

The corpus is world.jsonl, from the folder of --corpus: manual pages in four languages, each named by the start of its
`id`. Each language is a source of the pool, so that the rows of a pass are sorted by language before the shuffle. A
step's spread is the share of its tokens that would have to change language for it to have the corpus's mix.
The figure is the mean over the full steps of one epoch and over 5 seeds, at 2,048 tokens a row.

The corpus is smaller than one window of `blocks`, which then shuffles it whole. So the same is counted for a corpus in
which each language's pages come 64 times, over every 16th step. That is made with `repeat`, and reads no more files.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

FILE = "world.jsonl"
SEEDS = 5
CASES = [(1, 32), (1, 256), (64, 32), (64, 256)]
SPREADS = {case: counted(f"% spread, {case[0]}x, {case[1]} rows", str(case), min, digits=2) for case in CASES}


def prepare(workspace: Workspace) -> None:
    """Divides the corpus into a file for each language, so that a store can be made of any number of each."""
    import tokenloom as tl

    (workspace.shared / "languages").mkdir()
    lines: dict[str, list[str]] = {}
    with workspace.corpus.with_name(FILE).open(encoding="utf-8") as file:
        for line in file:
            lines.setdefault(json.loads(line)["id"].partition("/")[0], []).append(line)
    for number, own in enumerate(lines.values()):
        (workspace.shared / "languages" / f"{number}.jsonl").write_text("".join(own), encoding="utf-8")
    tl.prepare(recipe(workspace, 1))


def recipe(workspace: Workspace, times: int, **keys: Any) -> dict[str, Any]:
    """A pool with a source for each language. Its rows are those of the sources, one after another."""
    files: list[Path] = sorted((workspace.shared / "languages").iterdir())
    repeat = {"repeat": times} if times > 1 else {}
    return workspace.recipe(sources={path.stem: {"files": str(path)} | repeat for path in files}, **keys)


def spread(workspace: Workspace, shuffle: bool | str) -> Sample:
    import tokenloom as tl

    figures = {}
    tokens = 0
    with Stopwatch() as watch:
        for times, rows in CASES:
            spreads = []
            for seed in range(SEEDS):
                keys = recipe(workspace, times, shuffle=shuffle, batch_size=rows, seed=seed, drop_last=True)
                with tl.Loader(keys, tensors="numpy") as loader:
                    sizes = np.array([source.layout.documents.tokens for source in loader.cursor.run.sources])
                    for step in range(0, len(loader), 16 if times > 1 else 1):
                        batch = loader[step]
                        counts = np.bincount(batch.source_ids, batch.lengths, len(sizes))
                        spreads.append(np.abs(counts / counts.sum() - sizes / sizes.sum()).sum() / 2)
                        tokens += batch["input_ids"].size
            figures[str((times, rows))] = 100 * float(np.mean(spreads))
    return watch.sample(tokens, **figures)


def build(workspace: Workspace) -> Suite:
    shuffles = {"lanes": "lanes", "blocks": "blocks", "true": True}
    found = workspace.corpus.with_name(FILE).is_file()
    return Suite(
        contestants=[Contestant(name, partial(spread, shuffle=value), [prepare]) for name, value in shuffles.items()],
        metrics=list(SPREADS.values()),
        goals=[
            Goal(f"Spread against blocks, {times}x, {rows} rows", "lanes", metric, "at most", 1, ["blocks"])
            for (times, rows), metric in SPREADS.items()
        ],
        skipped=None if found else f"it needs {FILE} in the folder of --corpus.",
    )
