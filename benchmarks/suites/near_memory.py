"""The memory of `dedupe: near` on 10 million documents, from raw files and an empty cache to a store of GPT-2 tokens.

Each document is 16 random words. One in ten is a document of the first file with a capital letter, which only its
words give away. The last column but one counts documents, not tokens.
"""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import cleaning
from benchmarks.cleaning import Pages
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

DOCUMENTS, FILES, WORDS = 10_000_000, 20, 16
COPY_EVERY = 10
KEYS = {"dedupe": "near", "document": "line"}


def write_documents(workspace: Workspace) -> None:
    vocabulary = json.loads((workspace.gpt2 / "vocab.json").read_text(encoding="utf-8"))
    spelt = "".join(f"{token[1:]} " for token in vocabulary if re.fullmatch("\u0120[a-z]{3}", token))
    words = np.frombuffer(spelt.encode(), np.uint8).reshape(-1, 4)
    random = np.random.default_rng(0)
    folder = Pages(workspace, "many").folder
    folder.mkdir(parents=True)
    count = DOCUMENTS // FILES
    for number in range(FILES):
        lines = words[random.integers(len(words), size=(count, WORDS))].reshape(count, -1)
        lines[:, -1] = ord("\n")
        if number == 0:
            originals = np.delete(lines, np.s_[::COPY_EVERY], axis=0)
        copies = lines[::COPY_EVERY]
        copies[:] = originals[random.integers(len(originals), size=len(copies))]
        copies[:, 0] -= ord("a") - ord("A")
        lines.tofile(folder / f"{number:02}.txt")


def with_tokenloom(workspace: Workspace) -> Sample:
    cleaning.load_kernels({"dedupe": "near"}, workspace)
    with Stopwatch() as watch:
        store = cleaning.prepare(workspace, Pages(workspace, "many"), Path("cache").resolve(), KEYS)
    return watch.sample(store.counts["records"], removed=DOCUMENTS - len(store))


def build(workspace: Workspace) -> Suite:
    ours = Contestant(
        "tokenloom", with_tokenloom, [write_documents, partial(cleaning.load_kernels, {"dedupe": "near"})]
    )
    removed = counted("removed", "removed", max, 0)
    return Suite(
        contestants=[ours],
        metrics=[PEAK_MEMORY, SECONDS, removed],
        goals=[
            Goal("Memory", ours.name, PEAK_MEMORY, "at most", 1000),
            Goal("Copies found", ours.name, removed, "at least", DOCUMENTS // COPY_EVERY),
        ],
    )
