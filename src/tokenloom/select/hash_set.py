"""A set of 64-bit hashes that is asked about whole arrays at a time."""

import numpy as np

from tokenloom.arrays import Array, Ints

_MOST_BITS = 24


class HashSet:
    """Says which of many hashes are among a few. A table of leading bits spares most of them the binary search."""

    def __init__(self, hashes: Array) -> None:
        hashes = np.sort(hashes)  # np.unique builds a hash table first, which is many times slower
        self.sorted = np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])
        self._shift = 64 - min(_MOST_BITS, len(self.sorted).bit_length() + 6)
        self._possible = np.zeros(1 << (64 - self._shift), bool)
        self._possible[self.sorted >> self._shift] = True

    def find(self, hashes: Array) -> tuple[Ints, Ints]:
        """The places of the hashes that it holds, and the place of each in `sorted`."""
        near = np.flatnonzero(self._possible[hashes >> self._shift])
        at = np.minimum(np.searchsorted(self.sorted, hashes[near]), len(self.sorted) - 1)
        found = self.sorted[at] == hashes[near]
        return near[found], at[found]
