"""`decontaminate` beside datatrove's n-gram filter, on all cores, with GSM8K and MATH-500 questions hidden in pages.

Each question is in one page, with other case, spacing and punctuation. tokenloom is timed from raw files and an empty
cache to a store of GPT-2 tokens without those pages, and again with the tokens already cached. datatrove is timed from
the same files to uncompressed JSONL, with its default of 12-grams, and makes no tokens. Both times include indexing
the questions. Imports and compiled code are loaded before either starts.

Both get questions in pages of 4,000 characters, beside 8 MB of clean pages. tokenloom also gets pages of 20,000,
beside every page of the corpus. For lookalikes, every second question is a test item, and the pages that hold the
others count as clean. The last column but one counts pages, not tokens.
"""

import json
import math
from collections.abc import Set
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from benchmarks import cleaning
from benchmarks.cleaning import RATE, Pages
from benchmarks.corpus import read_texts, write_texts
from benchmarks.planted_questions import FIELDS, hide, read_questions
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

# Megabytes of clean pages, characters of a page around a question, and the step between questions that are test items.
INPUTS = {"part": (8, 4000, 1), "whole": (math.inf, 20_000, 1), "lookalikes": (0, 200, 2)}
GSM8K, MATH = FIELDS
CLEAN = "clean"


def items_file(pages: Pages) -> Path:
    return pages.folder.with_name("items.jsonl")


def write_pages(name: str, workspace: Workspace) -> None:
    assert workspace.data is not None
    megabytes, characters, step = INPUTS[name]
    random = Random(0)
    corpus = list(read_texts(workspace.corpus))
    labelled = [(text, CLEAN) for text in cleaning.sample_of_pages(workspace.corpus, megabytes)]
    items = []
    for file in FIELDS:
        questions = read_questions(workspace.data, file)
        items += questions[::step]
        for number, question in enumerate(questions):
            labelled.append((hide(question, corpus, characters, random), CLEAN if number % step else file))
    random.shuffle(labelled)
    pages = Pages(workspace, name)
    pages.write([text for text, _ in labelled])
    pages.answers.write_text(json.dumps([label for _, label in labelled]))
    write_texts(items_file(pages), items)


def score(pages: Pages, removed: Set[int]) -> dict[str, float]:
    labels = json.loads(pages.answers.read_text())
    gone = [labels[page] for page in removed]
    return {file: 100 * gone.count(file) / labels.count(file) for file in FIELDS} | {
        "bytes": pages.size(),
        "clean": labels.count(CLEAN),
        "wrong": gone.count(CLEAN),
        "wrong in 10,000": 10_000 * gone.count(CLEAN) / labels.count(CLEAN),
    }


def keys_for(pages: Pages) -> dict[str, Any]:
    return {"decontaminate": {"against": str(items_file(pages))}}


def compile_kernels(workspace: Workspace) -> None:
    cleaning.load_kernels(keys_for(Pages(workspace, "part")), workspace)


def with_tokenloom(name: str, workspace: Workspace, *, warm: bool = False) -> Sample:
    pages = Pages(workspace, name)
    watch, store = cleaning.time_tokenloom(workspace, pages, keys_for(pages), warm=warm)
    removed = {pages.at_line(file, line) for file, line, _ in store.left_out()}
    return watch.sample(len(store) + len(removed), **score(pages, removed))


def with_datatrove(name: str, workspace: Workspace) -> Sample:
    from datatrove.pipeline.decont import NGramsDecontFilter, NGramsDecontIndexer
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    pages = Pages(workspace, name)
    cleaning.load_datatrove()
    Path("index").mkdir()
    with Stopwatch() as watch:
        # Its indexer cannot be made without lighteval. The hashing needs only what a filter has too.
        indexer = NGramsDecontFilter("index")
        items = read_texts(items_file(pages))
        hashes = {value for item in items for value in NGramsDecontIndexer.compute_hashes(indexer, item)}
        np.array(list(hashes), np.uint64).tofile("index/items.index.hashes")
        steps = [JsonlReader(str(pages.folder)), NGramsDecontFilter("index"), JsonlWriter("kept", compression=None)]
        cleaning.run_datatrove(workspace, "filter", steps, pages.files)
    every = pages.read().keys()
    return watch.sample(len(every), **score(pages, every - set(cleaning.kept_by_datatrove(pages, "kept"))))


def build(workspace: Workspace) -> Suite:
    write = {name: partial(write_pages, name) for name in INPUTS}

    def contestant(title: str, run: Any, name: str, *setup: Any) -> Contestant:
        return Contestant(title, partial(run, name), [write[name], *setup], work=name)

    ours = contestant("tokenloom", with_tokenloom, "part", compile_kernels)
    tokenize = partial(cleaning.tokenize, "part")
    warm = contestant("tokenloom, tokens cached", partial(with_tokenloom, warm=True), "part", tokenize)
    peer = contestant("datatrove", with_datatrove, "part")
    whole = contestant("tokenloom, the whole corpus", with_tokenloom, "whole")
    lookalikes = [
        contestant("tokenloom, lookalikes", with_tokenloom, "lookalikes"),
        contestant("datatrove, lookalikes", with_datatrove, "lookalikes"),
    ]
    found = [counted("% of GSM8K", GSM8K, max, 2), counted("% of MATH-500", MATH, max, 2)]
    clean = [counted("clean pages", "clean", max, 0), counted("of them removed", "wrong", min, 0)]
    has_data = workspace.data is not None and all((workspace.data / file).is_file() for file in FIELDS)
    return Suite(
        contestants=[ours, warm, peer, whole, *lookalikes],
        metrics=[RATE, SECONDS, PEAK_MEMORY, *found, *clean],
        goals=[
            Goal("Speed against datatrove", ours.name, RATE, "at least", 10, [peer.name]),
            *(Goal("Questions found", whole.name, metric, "at least", 99) for metric in found),
            Goal("Clean pages removed", whole.name, counted("in 10,000", "wrong in 10,000", min, 2), "at most", 1),
        ],
        skipped=None if has_data else f"it needs {GSM8K} and {MATH}. Name their folder with --data, or DATA= for make.",
    )
