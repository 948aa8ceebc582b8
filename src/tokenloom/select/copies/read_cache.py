"""Reads scattered parts of a spilled array from its file, through a cache of fixed size.

Reading them through the map would cost a page fault each time, since its pages are released to bound memory.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import inlined

BLOCKS = 1 << 16
"""A power of two. Block b has place b modulo this."""
WORDS = 128
"""In a block, of 64 bits each."""
_pread = types.ExternalFunction("pread", types.ssize_t(types.intc, types.uintp, types.size_t, types.int64))


class ReadCache(NamedTuple):
    """It takes memory only as it fills."""

    numbers: Ints
    """Of the block at each place, from 1."""
    blocks: Array

    @classmethod
    def empty(cls) -> "ReadCache":
        return cls(np.zeros(BLOCKS, np.int64), np.empty((BLOCKS, WORDS), np.uint64))


@inlined
def read(words: Array, file: int, settled: int, cache: ReadCache, start: int, into: Array) -> None:
    """Copies `words` from `start` on. Those before `settled` no longer change, and may be taken from their `file`."""
    done = 0
    while done < len(into):
        block, offset = divmod(start + done, WORDS)
        place = block & (len(cache.numbers) - 1)
        if (block + 1) * WORDS > settled:
            break
        if cache.numbers[place] != block + 1:
            cache.numbers[place] = 0
            if _pread(file, cache.blocks[place].ctypes.data, 8 * WORDS, 8 * WORDS * block) != 8 * WORDS:
                break
            cache.numbers[place] = block + 1
        size = min(WORDS - offset, len(into) - done)
        for at in range(size):
            into[np.uint64(done + at)] = cache.blocks[np.uint64(place), np.uint64(offset + at)]
        done += size
    for at in range(done, len(into)):
        into[np.uint64(at)] = words[np.uint64(start + at)]
