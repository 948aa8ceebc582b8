"""Names the documents that a search for copies takes, and the rows in which it gives its matches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.select.selection import Scope
from tokenloom.store.shard import HELD_OUT

VERSION = 2
"""Raise it when the same words would give other signatures or matches."""

# The columns of a table of matches, whose rows are in the order of their documents. OTHER_SOURCE is a place in the
# search's `sources`. BOTH and EITHER count shingles. IS_EXACT is 1 where the contents are the same.
SHARD, ROW, OTHER_SOURCE, OTHER_SHARD, OTHER_ROW, BOTH, EITHER, IS_EXACT = range(8)
COLUMNS = 8


@dataclass(frozen=True)
class Documents:
    """Those of one split of a source, with or without the ones that `holdout` drew from its training files."""

    source: str
    split: str
    with_drawn: bool = False
    """For train: adds them, each at its place in the files."""
    without_drawn: bool = False
    """For validation: leaves them out."""

    def identity(self, scope: Scope) -> list[object]:
        """JSON for which documents these are."""
        files = scope.stores[self.source]
        splits = [self.split, "validation"] if self.with_drawn else [self.split]
        return [self.source, self.without_drawn, *map(files.identity, splits)]

    def flags(self, scope: Scope) -> Iterator[tuple[int, Array]]:
        """The number of each shard that has any of them, and a flag for each of its documents."""
        files = scope.stores[self.source]
        taken = files.taken(self.split)
        for number in range(*files.manifest.splits[self.split].shards):
            flags = taken(number)
            if self.with_drawn:
                flags |= self._drawn(scope, number)
            if self.without_drawn:
                flags &= ~self._drawn(scope, number)
            if flags.any():
                yield number, flags

    def _drawn(self, scope: Scope, number: int) -> Array:
        files = scope.stores[self.source]
        flags = files.taken("validation")(number)
        if number not in range(*files.manifest.splits["train"].shards):
            flags[:] = False
        elif (shard := files.shard(number)).rows(HELD_OUT):  # a record that names its split was not drawn
            flags[shard.checked(HELD_OUT)[:, 0]] = False
        return flags


@dataclass(frozen=True)
class Part:
    """The documents that a search takes from one shard. They have the numbers from `first` on."""

    source: str
    shard: int
    first: int
    count: int
    bits: Array

    @property
    def rows(self) -> Ints:
        return np.flatnonzero(np.unpackbits(self.bits))


def parts_of(scope: Scope, sets: tuple[Documents, ...], first: int) -> list[Part]:
    """Numbers the documents in their order."""
    parts = []
    for documents in sets:
        for number, flags in documents.flags(scope):
            parts.append(Part(documents.source, number, first, int(np.count_nonzero(flags)), np.packbits(flags)))
            first += parts[-1].count
    return parts


@dataclass(frozen=True)
class Search:
    """Looks for copies of `others` among `own`. With no others, it looks for copies of earlier ones of its own."""

    own: Documents
    others: tuple[Documents, ...] = ()
    threshold: float | None = None
    """None for exact copies."""

    @property
    def sources(self) -> list[str]:
        return sorted({documents.source for documents in (self.own, *self.others)})

    def identity(self, scope: Scope) -> list[object]:
        """JSON for all that decides its matches."""
        sets = [documents.identity(scope) for documents in (self.own, *self.others)]
        words = [scope.words_identity(name) for name in self.sources] if self.threshold else None
        return ["copies", VERSION, self.threshold, sets, words]
