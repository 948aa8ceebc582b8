"""A stream: the endless rows of the pool or of one source with a share, pass after pass, each in a keyed order."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds, groups
from tokenloom.order.layout import Layout
from tokenloom.order.shuffles import SHUFFLES

EMPTY = -1


@dataclass(frozen=True)
class Rows:
    """Rows as parallel arrays. `source` numbers the run's sources, and is EMPTY for a row that only tops a batch up."""

    source: Ints
    passes: Ints
    row: Ints
    length: Ints
    targets: Ints

    @classmethod
    def empty(cls, count: int) -> "Rows":
        return cls(np.full(count, EMPTY), *np.zeros((4, count), np.int64))

    @classmethod
    def join(cls, parts: "list[Rows]") -> "Rows":
        return (
            parts[0]
            if len(parts) == 1
            else cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        )

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, at: Ints | slice) -> "Rows":
        return Rows(self.source[at], self.passes[at], self.row[at], self.length[at], self.targets[at])


class Stream:
    """Place k is row k % size of the order of pass k // size."""

    def __init__(self, name: str, layouts: dict[int, Layout], seed: int, shuffle: bool | str) -> None:
        """`name` is empty for the pool. `layouts` has each source's under its number in the run."""
        self.name = name
        self.layouts = list(layouts.values())
        self.sources = np.array(list(layouts))
        self.edges = bounds([layout.rows for layout in self.layouts])
        self.size = int(self.edges[-1])
        self.shuffle = SHUFFLES[shuffle](name, self.size, self.layouts[0].setting.seq_len, seed)

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        """The row, among those of all its sources, at each place of a pass. `inverse` gives the place of each row."""
        return self.shuffle.order(passes, places, inverse)

    def rows(self, start: int, stop: int, shuffled: bool = True) -> Rows:
        """The rows at places start:stop, with their lengths and targets."""
        rows = np.arange(start, stop)
        passes = rows // self.size
        rows -= passes * self.size  # several times as fast as numpy's remainder
        if shuffled:
            rows = self.order(passes, rows)
        if len(self.layouts) == 1:
            return Rows(np.full(len(rows), self.sources[0]), passes, rows, *self.layouts[0].measure(passes, rows))
        members = np.searchsorted(self.edges, rows, "right") - 1
        rows = rows - self.edges[members]
        lengths, targets = np.empty_like(rows), np.empty_like(rows)
        for member, at in groups(members):
            lengths[at], targets[at] = self.layouts[member].measure(passes[at], rows[at])
        return Rows(self.sources[members], passes, rows, lengths, targets)
