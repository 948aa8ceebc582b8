"""`dedupe: near` on one page of 100 words, repeated 100,000 and a million times: the time must be linear.

The copies are exact, or each has a word of its own at a random place. With four such words they are no near-copies of
each other, so nearly all are kept though they share bands. The tokens are already cached, and imports and compiled code
are loaded before the time starts. The last column but one counts pages, not tokens.
"""

import json
from functools import partial
from random import Random

from benchmarks import cleaning
from benchmarks.cleaning import Pages
from benchmarks.stopwatch import Sample
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite, counted
from benchmarks.workspace import Workspace

FEW, MANY = 100_000, 1_000_000
WORDS = 100
CHANGES = {"exact": 0, "one word changed": 1, "four words changed": 4}
# The threshold is written, because by default the removal of most of a source is a question.
KEYS = {"dedupe": {"threshold": 0.8}}


def write_pages(name: str, changes: int, copies: int, workspace: Workspace) -> None:
    random = Random(0)
    vocabulary = json.loads((workspace.gpt2 / "vocab.json").read_text(encoding="utf-8"))
    short = [token[1:] for token in vocabulary if len(token) == 4 and token[0] == "\u0120" and token[1:].islower()]
    page = random.sample([word for word in short if word.isascii()], WORDS)
    pages = Pages(workspace, name)
    pages.folder.mkdir(parents=True)
    with (pages.folder / "000.jsonl").open("w") as file:
        for copy in range(copies):
            words = page.copy()
            for place in random.sample(range(WORDS), changes):
                words[place] = f"x{copy}"
            print(json.dumps({"text": " ".join(words)}), file=file)
    cleaning.tokenize(name, workspace)


def with_tokenloom(name: str, workspace: Workspace) -> Sample:
    watch, store = cleaning.time_tokenloom(workspace, Pages(workspace, name), KEYS, warm=True)
    return watch.sample(store.counts["records"], kept=len(store))


def build(workspace: Workspace) -> Suite:
    each_page = Metric("\u00b5s a page", lambda _, sample: 1e6 * sample.seconds / sample.tokens, min, digits=1)
    contestants, goals = [], []
    for kind, changes in CHANGES.items():
        for copies in (FEW, MANY):
            name = f"{changes}-{copies}"
            setup = [partial(write_pages, name, changes, copies)]
            contestants.append(Contestant(f"{kind}, {copies:,}", partial(with_tokenloom, name), setup, str(copies)))
        few, many = contestants[-2:]
        goals.append(
            Goal(f"{kind}: time a page, with 25% for noise", many.name, each_page, "at most", 1.25, [few.name])
        )
    return Suite(
        contestants=contestants, metrics=[each_page, SECONDS, PEAK_MEMORY, counted("kept", "kept", min, 0)], goals=goals
    )
