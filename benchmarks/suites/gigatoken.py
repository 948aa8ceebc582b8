"""Preparing JSONL beside gigatoken alone: all cores, a cold cache, imports aside, and the input in the page cache.

tokenloom is timed as in the suite `prepare`: it loads its tokenizer, and writes and syncs a store. gigatoken reads the
file itself, which its guide names as its fastest way, and leaves the ids in memory.
"""

from functools import partial

from benchmarks.corpus import read_texts
from benchmarks.gpt2 import EOS
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.suites.prepare import compile_kernels, with_tokenloom
from benchmarks.workspace import Workspace

# From this size on, tokenloom's start is a small part of its time.
LARGE_MEGABYTES = 300


def with_gigatoken(workspace: Workspace, times_loading: bool) -> Sample:
    """The count of its tokens gets the EOS of each document, which it does not add."""
    import awkward
    import gigatoken

    load = partial(gigatoken.Tokenizer, workspace.gpt2 / "tokenizer.json")
    loaded = None if times_loading else load()
    with Stopwatch() as watch:
        ids = (loaded or load()).encode_files(gigatoken.JsonlFileSource([workspace.corpus], field="text"))
    lengths = awkward.to_numpy(awkward.num(ids))
    return watch.sample(lengths.sum() + (lengths > 0).sum())


def build(workspace: Workspace) -> Suite:
    ours = Contestant("tokenloom", with_tokenloom, setup=[compile_kernels])
    # gigatoken always reads a control string as its token, where tokenloom keeps it as text.
    work = "parsed" if any(EOS in text for text in read_texts(workspace.corpus)) else ours.work
    alone = Contestant("gigatoken alone, already loaded", partial(with_gigatoken, times_loading=False), work=work)
    loading = Contestant("gigatoken alone, with its loading", partial(with_gigatoken, times_loading=True), work=work)
    megabytes = workspace.corpus.stat().st_size / 1e6
    rate = Metric("MB/s", lambda _, sample: megabytes / sample.seconds, max, digits=1)
    aim = 1 if megabytes >= LARGE_MEGABYTES else 0.8
    return Suite(
        contestants=[ours, alone, loading],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[
            Goal("Speed against gigatoken, already loaded", ours.name, rate, "at least", aim, [alone.name]),
            Goal("Memory", ours.name, PEAK_MEMORY, "at most", 800),
        ],
    )
