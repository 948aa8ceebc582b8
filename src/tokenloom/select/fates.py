"""The split that each document of some shards is in, while selections run. It takes one byte for each document."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.store.shard import Shard

REMOVED = 255
"""Any other fate is the number of a split."""


class Fates:
    """`values` has a byte for each document of the shards, which are numbered from `first` in their store."""

    def __init__(self, shards: list[Shard], values: Array, first: int = 0) -> None:
        self.shards = shards
        self.values = values
        self.first = first
        self.edges: list[int] = bounds([shard.rows("hashes") for shard in shards]).tolist()

    def of_shards(self) -> Iterator[Array]:
        return (self.values[start:stop] for start, stop in itertools.pairwise(self.edges))


@dataclass(frozen=True)
class ShardCandidates:
    """The candidates that lie in one shard."""

    number: int
    """The shard's number in its store."""
    shard: Shard
    rows: Ints
    """Their numbers in the shard."""
    ids: Ints
    """Their numbers over all shards, as `Candidates.take_out` takes them."""

    def own(self, array: Array) -> Array:
        """Their rows of an array that has one for each document of the shard."""
        return array if len(array) == len(self.rows) else array[self.rows]

    @functools.cached_property
    def hashes(self) -> Array:
        return self.own(self.shard.checked("hashes"))

    @property
    def lengths(self) -> Ints:
        """In tokens."""
        return self.own(np.diff(self.shard.checked("offsets")))

    def column(self, name: str) -> Array:
        """Their values in a column that has one for each document."""
        return self.own(self.shard.checked(name))


class Candidates:
    """The documents that are still in one split. A selection may go through them often, a shard at a time."""

    def __init__(self, fates: Fates, split: str, fate: int, destination: int = REMOVED) -> None:
        self.split = split
        self.taken_out = 0
        self._fates = fates
        self._fate = fate
        self._destination = destination

    @property
    def at_most(self) -> int:
        """An upper bound on their number."""
        return self._fates.edges[-1]

    def __iter__(self) -> Iterator[ShardCandidates]:
        fates = self._fates
        for at, (shard, values) in enumerate(zip(fates.shards, fates.of_shards(), strict=True)):
            if len(rows := np.flatnonzero(values == self._fate)):
                yield ShardCandidates(fates.first + at, shard, rows, rows + fates.edges[at])

    def take_out(self, ids: Ints) -> None:
        """Each candidate may be named once."""
        self._fates.values[ids] = self._destination
        self.taken_out += len(ids)
