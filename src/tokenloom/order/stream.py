"""A stream: the endless rows of the pool or of one source with a share, pass after pass, each in a keyed order."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds, groups
from tokenloom.hashing import key
from tokenloom.order.layout import Layout
from tokenloom.order.shuffle import permute

# With `shuffle: blocks`, a block is about this many tokens, and rows are shuffled over this many blocks at a time.
BLOCK_TOKENS, BLOCKS_AT_ONCE = 1 << 20, 64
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
        """`name` is empty for the pool. `layouts` has each member's under its number in the run."""
        self.name, self.layouts, self.shuffle = name, list(layouts.values()), shuffle
        self.sources = np.array(list(layouts))
        self.edges = bounds([layout.rows for layout in self.layouts])
        self.size = int(self.edges[-1])
        self.keys = key(seed, name, "rows"), key(seed, name, "blocks")

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        """The row, among those of all members, at each place of a pass. `inverse` gives the place of each row."""
        if self.shuffle != "blocks":
            return permute(places, self.size, self.keys[0], passes, inverse) if self.shuffle else places
        block = max(1, BLOCK_TOKENS // self.layouts[0].setting.seq_len)
        stages = [self._within_windows, self._between_blocks]
        for stage in reversed(stages) if inverse else stages:
            places = stage(passes, places, block, inverse)
        return places

    def _within_windows(self, passes: Ints, places: Ints, block: int, inverse: bool) -> Ints:
        size = block * BLOCKS_AT_ONCE
        window, inside = np.divmod(places, size)
        sizes, number = np.minimum(size, self.size - window * size), passes * (self.size // size + 1) + window
        return window * size + permute(inside, sizes, self.keys[0], number, inverse)

    def _between_blocks(self, passes: Ints, places: Ints, block: int, inverse: bool) -> Ints:
        number, inside = np.divmod(places, block)
        whole = number < self.size // block  # a short last block stays last
        number[whole] = permute(number[whole], self.size // block, self.keys[1], passes[whole], inverse)
        return number * block + inside

    def rows(self, start: int, stop: int, shuffled: bool = True) -> Rows:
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
