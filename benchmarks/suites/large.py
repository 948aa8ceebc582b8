"""The work of the `load` suite in batches of 64 x 8192: one core, with the data in the page cache.

Batches of this size are beyond the processor's inner caches, and the allocator returns their memory to the system.
"""

from functools import partial

from benchmarks.suite import TOKEN_RATE, Contestant, Suite
from benchmarks.suites import load
from benchmarks.workspace import Workspace

SHAPE = 64, 8192


def build(workspace: Workspace) -> Suite:
    ours, loop = (
        Contestant(name, partial(load.time_batches, partial(serve, shape=SHAPE), SHAPE), [setup])
        for name, serve, setup in (
            ("tokenloom", load.from_tokenloom, load.write_store),
            (load.MEMMAP_LOOP.name, load.from_memmap_loop, load.write_tokens),
        )
    )
    return Suite(contestants=[ours, loop], metrics=[TOKEN_RATE], goals=[], one_core=True)
