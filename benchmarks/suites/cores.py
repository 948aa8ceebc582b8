"""Preparing JSONL on 1, 2, 4 and so on up to all of the machine's cores, timed as in the suite `prepare`.

Each trial is confined to its cores, and tokenloom picks its own threads or processes. Building the engine takes one
core however many there are, so give a corpus of at least 100 MB for each core to see the steady rate. Linux only.
"""

import os
from functools import partial

import psutil

from benchmarks.harness import can_pin
from benchmarks.stopwatch import Sample
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Metric, Suite
from benchmarks.suites.prepare import compile_kernels, with_tokenloom
from benchmarks.workspace import Workspace


def core_counts(cores: int) -> list[int]:
    """All cores first, since the table compares the first contestant with the others."""
    return [cores, *(1 << power for power in reversed(range((cores - 1).bit_length())))]


def on_cores(workspace: Workspace, count: int) -> Sample:
    os.environ.pop("TOKENLOOM_WORKERS", None)
    chosen = sorted(os.sched_getaffinity(0))[:count]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, chosen)
    return with_tokenloom(workspace)


def build(workspace: Workspace) -> Suite:
    counts = {"1 core" if count == 1 else f"{count} cores": count for count in core_counts(workspace.cores)}
    megabytes = workspace.corpus.stat().st_size / 1e6
    rate = Metric("MB/s", lambda _, sample: megabytes / sample.seconds, max, digits=1)
    per_core = Metric("MB/s a core", lambda who, sample: rate.value(who, sample) / counts[who.name], max, digits=1)
    return Suite(
        contestants=[
            Contestant(name, partial(on_cores, count=count), [compile_kernels]) for name, count in counts.items()
        ],
        metrics=[rate, per_core, SECONDS, PEAK_MEMORY],
        goals=[],
        skipped=None if can_pin() else "this system cannot confine a process to some cores.",
    )
