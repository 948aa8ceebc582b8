"""Tracks the downloaded blocks that an epoch of `shuffle: blocks` will need a second time.

A group of shuffled rows ends inside a stored block, which it shares with the next group. This boundary block is *open*
until that group has come too, and until then one of its two neighbours is a block that the pass has not seen.
"""

import numpy as np

from tokenloom.arrays import Ints, bounds


class BoundaryBlocks:
    """Records which blocks each source's current pass has read.

    Blocks are numbered through all remote shards. `blocks` has the count of each shard, 0 for a local one.
    """

    def __init__(self, blocks: Ints, first_shards: list[int]) -> None:
        self._edges = bounds(blocks)
        self._first_shards = first_shards
        self.total = int(self._edges[-1])
        self._seen = np.zeros(self.total, bool)
        self._passes: dict[int, int] = {}

    def _of_source(self, source: int) -> slice:
        return slice(*self._edges[self._first_shards[source : source + 2]].tolist())

    def see(self, shards: Ints, blocks: Ints, passes: dict[int, int]) -> int:
        """Marks blocks as read, and returns how many are new. `passes` has each source's current pass."""
        for source, number in passes.items():
            if self._passes.get(source) != number:
                self._passes[source] = number
                self._seen[self._of_source(source)] = False
        numbers = self._edges[shards] + blocks
        new = int(np.count_nonzero(~self._seen[numbers]))
        self._seen[numbers] = True
        return new

    def open(self) -> tuple[Ints, Ints]:
        """The shard and the block of each open boundary."""
        found = [np.zeros(0, np.int64)]
        for part in map(self._of_source, self._passes):
            seen = self._seen[part]  # a ring, as `concat` is
            found.append(part.start + np.flatnonzero(seen & ~(np.roll(seen, 1) & np.roll(seen, -1))))
        numbers = np.concatenate(found)
        shards = np.searchsorted(self._edges, numbers, "right") - 1
        return shards, numbers - self._edges[shards]
