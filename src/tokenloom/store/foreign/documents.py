"""What every format is written from: the lengths and tokens of a split's documents, a bounded amount at a time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.store.foreign import file

if TYPE_CHECKING:  # it brings numba, which reading token files does not need
    from tokenloom.store.document_index import DocumentIndex


def lengths(index: "DocumentIndex") -> Iterator[Ints]:
    """The length of every document, in order."""
    return (counts for _, counts in _spans(index))


def tokens(index: "DocumentIndex", dtype: str) -> Iterator[Array]:
    """All ids in their stored order. Documents that lie together in a shard are read together."""
    for starts, counts in _spans(index):
        shards, offsets, _ = index.place(starts)
        ends = offsets + counts
        # A run of adjacent documents starts wherever the shard changes or a gap opens.
        firsts = np.flatnonzero(np.r_[True, (shards[1:] != shards[:-1]) | (offsets[1:] != ends[:-1])])
        lasts = np.r_[firsts[1:], len(ends)] - 1
        for shard, start, stop in np.column_stack([shards[firsts], offsets[firsts], ends[lasts]]).tolist():
            for at in range(start, stop, file.TOKENS_AT_ONCE):
                yield index.read(shard, at, min(at + file.TOKENS_AT_ONCE, stop), dtype)


def _spans(index: "DocumentIndex") -> Iterator[tuple[Ints, Ints]]:
    for first in range(0, index.count, file.ENTRIES_AT_ONCE):
        yield index.spans(np.arange(first, min(first + file.ENTRIES_AT_ONCE, index.count)))
