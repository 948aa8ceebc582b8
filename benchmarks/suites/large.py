"""The work of the `load` suite in batches of 64 x 8192: one core, with the data in the page cache.

Batches of this size are beyond the processor's inner caches, and the allocator returns their memory to the system.
"""

from functools import partial

from benchmarks.suite import TOKEN_RATE, Suite
from benchmarks.suites import load
from benchmarks.workspace import Workspace

SHAPE = 64, 8192


def build(workspace: Workspace) -> Suite:
    ours = load.contestant("tokenloom", partial(load.from_tokenloom, shape=SHAPE), load.write_store, shape=SHAPE)
    loop = load.contestant(
        load.MEMMAP_LOOP.name, partial(load.from_memmap_loop, shape=SHAPE), load.write_tokens, shape=SHAPE
    )
    return Suite(contestants=[ours, loop], metrics=[TOKEN_RATE], goals=[], one_core=True)
