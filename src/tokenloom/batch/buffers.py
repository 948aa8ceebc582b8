"""A pool of batch buffers. A buffer is reused only once nothing refers to it."""

import sys
from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tokenloom.arrays import Ints
from tokenloom.compiled import LANES, early_kernel
from tokenloom.forks import fork_safe_lock

# Padding between a buffer's arrays. Without it they are often a power of two apart, and compete for cache sets.
_GAP = 21 * LANES
# Buffers per size class. Enough for all sides of the batches that a loop holds and that are prefetched.
_MOST_KEPT = 10


@early_kernel
def _allocate(arrays: int, rows: int, width: int) -> Ints:
    """A buffer whose arrays are contiguous and start on cache lines, where vector stores are a tenth faster.

    What owns the memory is no array, so numpy makes the result the base of every view that descends from it.
    """
    step = -(-rows * width // LANES) * LANES + _GAP
    memory = np.empty(arrays * step, np.int64)
    skip = -(np.int64(memory.ctypes.data) >> 3) & 7
    return as_strided(memory[skip:], (arrays, rows, width), (8 * step, 8 * width, 8))


class Buffers:
    """Reuses batch buffers, since the allocator frees large ones and new pages cost many times a fill."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._kept: defaultdict[tuple[int, int], list[Ints]] = defaultdict(list)

    def take(self, shape: tuple[int, int, int]) -> Ints:
        """An uninitialised buffer of shape (arrays, rows, width) that only the caller refers to."""
        arrays, rows, width = shape
        with self._lock:
            # A batch that the caller keeps holds its whole array, so only sizes within a factor of two share one.
            kept = self._kept[arrays, (rows * width).bit_length()]
            for at in range(len(kept)):
                if sys.getrefcount(kept[at]) == 2:  # the list's reference, and this call's
                    if kept[at].shape == shape:
                        return kept[at]
                    if kept[at][0].size >= rows * width:
                        return kept[at].reshape(arrays, -1)[:, : rows * width].reshape(shape)
                    del kept[at]  # a larger one takes its place
                    break
            kept.append(_allocate(*shape))
            del kept[:-_MOST_KEPT]
            return kept[-1]
