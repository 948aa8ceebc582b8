"""`shuffle: documents` against `shuffle: true`, on one core, in batches of 32 x 2048.

The store of 10 million documents is the hard case: a row has about 50 of them, where `true` without `isolate` reads
one run of tokens. `first s` runs from making the loader to a batch of the eighth pass, with an empty cache. Imports and
compiled code are loaded before it starts. The rate is that of the 1,500 batches after it.
"""

import time
from functools import partial
from itertools import islice

from benchmarks import many_documents
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, TOKEN_RATE, Contestant, Goal, Suite, counted
from benchmarks.suites.load import write_store
from benchmarks.workspace import Workspace

PASS, BATCHES = 7, 1500
FIRST_BATCH = counted("first s", "first", min, digits=2)


def load(workspace: Workspace, shuffle: bool | str, many: bool, isolate: bool) -> Sample:
    import tokenloom as tl

    records = [{"text": "a" * (1 + number % 9)} for number in range(2000)]
    few = {"tokenizer": "bytes", "cache_dir": "few", "sources": {"few": {"records": records, "isolate": isolate}}}
    tl.Loader(few | {"seq_len": 64, "batch_size": 8, "shuffle": shuffle}, tensors="numpy")[0]

    recipe = workspace.recipe(shuffle=shuffle, steps="forever")
    if many:
        sources = {"many": many_documents.source(workspace, isolate=isolate)}
        recipe |= {"tokenizer": None, "sources": sources, "cache_dir": "cache"}
    started = time.monotonic()
    with tl.Loader(recipe, tensors="numpy") as loader:
        loader.seek(PASS * loader.cursor.run.order.streams[0].size // recipe["batch_size"] + 1)
        batches = iter(loader)
        next(batches)
        first = time.monotonic() - started
        with Stopwatch() as watch:
            tokens = sum(batch["input_ids"].size for batch in islice(batches, BATCHES))
    return watch.sample(tokens, first=first)


def build(workspace: Workspace) -> Suite:
    cases = {"10 M documents": (True, False), "10 M isolated documents": (True, True), "the corpus": (False, False)}
    contestants = []
    goals = []
    for case, (many, isolate) in cases.items():
        setup = [many_documents.write_store if many else write_store]
        ours, peer = (
            Contestant(f"{case}, {name}", partial(load, shuffle=shuffle, many=many, isolate=isolate), setup)
            for name, shuffle in (("documents", "documents"), ("true", True))
        )
        contestants += [ours, peer]
        goals.append(Goal(f"Loading {case} against shuffle: true", ours.name, TOKEN_RATE, "at least", 0.5, [peer.name]))
        if many:
            goals.append(Goal(f"First batch of a pass of {case}", ours.name, FIRST_BATCH, "at most", 2))
    return Suite(contestants=contestants, metrics=[TOKEN_RATE, FIRST_BATCH, PEAK_MEMORY], goals=goals, one_core=True)
