"""What every format is written from: the documents of a store, a bounded amount at a time."""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.store.foreign import file
from tokenloom.store.store import Store


def _spans(store: Store) -> Iterator[tuple[Ints, Ints]]:
    for first in range(0, len(store), file.ENTRIES_AT_ONCE):
        yield store._index.spans(np.arange(first, min(first + file.ENTRIES_AT_ONCE, len(store))))


def lengths(store: Store) -> Iterator[Ints]:
    return (counts for _, counts in _spans(store))


def tokens(store: Store, dtype: str) -> Iterator[Array]:
    """All ids in their stored order. Documents that lie together are read together."""
    for starts, counts in _spans(store):
        shards, offsets, _ = store._index.place(starts)
        ends = offsets + counts
        firsts = np.flatnonzero(np.r_[True, (shards[1:] != shards[:-1]) | (offsets[1:] != ends[:-1])])
        runs = np.column_stack([shards[firsts], offsets[firsts], ends[np.r_[firsts[1:], 0] - 1]])
        for shard, start, stop in runs.tolist():
            for at in range(start, stop, file.TOKENS_AT_ONCE):
                yield store._index.read(shard, at, min(at + file.TOKENS_AT_ONCE, stop), dtype)
