"""The rows of the format `padded`: each isolated document is taken out of the row in which it was packed."""

import bisect
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.batch import fill
from tokenloom.compiled import kernel

_BITS = 32
_ROWS, _PLACES, _LENGTHS, _CUTS = range(4)


@dataclass(frozen=True)
class Unpacked:
    """Maps unpacked rows to packed ones, as parallel arrays in packed order. An empty row stays, with length 0."""

    rows: Ints
    """The packed row that each comes from."""
    places: Ints
    """Where it starts in that row."""
    lengths: Ints
    widths: Ints
    """The positions that it needs: its length, or that of its longest side."""

    @classmethod
    def of_documents(cls, pieces: Ints, edges: Ints, align: int = 1) -> "tuple[Unpacked, Ints]":
        """Makes a row of each document. Also returns the new rows' edges among the pieces.

        Packed row r has pieces edges[r]:edges[r + 1]. With `align`, an empty row needs that many positions.
        """
        table = _list_documents(pieces, edges)
        rows, places, lengths = table[:_CUTS, :-1]
        return cls(rows, places, lengths, lengths if align == 1 else np.maximum(lengths, align)), table[_CUTS]

    @classmethod
    def of_whole_rows(cls, pieces: Ints, edges: Ints) -> "tuple[Unpacked, Ints]":
        """Keeps each row whole, for rows whose segments are the sides of one document."""
        firsts, rows, ends = _starts(pieces, edges)
        widths = np.zeros(len(edges) - 1, np.int64)
        np.maximum.at(widths, rows, np.diff(ends[firsts], append=ends[-1]))
        return cls(np.arange(len(widths)), np.zeros_like(widths), np.diff(ends[edges - edges[0]]), widths), edges

    def __getitem__(self, at: Ints) -> "Unpacked":
        return Unpacked(self.rows[at], self.places[at], self.lengths[at], self.widths[at])

    @property
    def width(self) -> int:
        return max(1, int(self.widths.max()))

    def find(self, rows: Ints, counts: Ints) -> Ints:
        """The unpacked row of each segment, or -1, given each one's packed row and length.

        All segments of a packed row must be given, in order.
        """
        ends = bounds(counts)
        keys = rows << _BITS | ends[:-1] - ends[np.searchsorted(rows, rows)]
        starts = self.rows << _BITS | self.places
        at = np.searchsorted(starts, keys, "right") - 1
        return np.where((at >= 0) & (keys < starts[at] + self.lengths[at]), at, -1)

    def divide(self, parts: int) -> list[Ints]:
        """Groups rows of like width, so that the largest group has the fewest positions once it is padded."""
        # 1. Sort the rows, widest first, so that a group is as wide as its first row.
        order = np.argsort(-self.widths, kind="stable")
        widths = np.maximum(self.widths[order], 1).tolist()

        # 2. For a budget of positions, fill the groups greedily, leaving a row for each later group.
        def cuts(budget: int) -> list[int]:
            found = [0]
            for later in reversed(range(parts)):
                found.append(min(found[-1] + budget // widths[found[-1]], len(widths) - later))
            return found

        # 3. Bisect for the smallest budget that takes all rows.
        budgets = range(widths[0], widths[0] * len(widths) + 1)
        least = budgets[bisect.bisect_left(budgets, len(widths), key=lambda budget: cuts(budget)[-1])]
        return [np.sort(group) for group in np.split(order, cuts(least)[1:-1])]


@kernel
def _list_documents(pieces: Ints, edges: Ints) -> Ints:
    """A column for each document and each empty row, with its first piece under _CUTS. A last column closes those."""
    table = np.zeros((4, edges[-1] - edges[0] + len(edges)), np.int64)
    count = 0
    for row in range(len(edges) - 1):
        table[_ROWS, count] = row
        table[_CUTS, count] = edges[row]
        place = 0
        for at in range(edges[row], edges[row + 1]):
            if place and pieces[at, fill.POSITION] == 0:
                count += 1
                table[_ROWS, count] = row
                table[_PLACES, count] = place
                table[_CUTS, count] = at
            table[_LENGTHS, count] += pieces[at, fill.COUNT]
            place += pieces[at, fill.COUNT]
        count += 1
    table[_CUTS, count] = edges[-1]
    return table[:, : count + 1].copy()


def _starts(pieces: Ints, edges: Ints) -> tuple[Ints, Ints, Ints]:
    """Among these rows' pieces: those that start a document, their rows, and the running count of tokens."""
    own = pieces[edges[0] : edges[-1]]
    firsts = np.flatnonzero(own[:, fill.POSITION] == 0)
    return firsts, np.searchsorted(edges, firsts + edges[0], "right") - 1, bounds(own[:, fill.COUNT])
