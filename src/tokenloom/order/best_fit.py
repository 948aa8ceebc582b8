"""Best-fit decreasing on a histogram of lengths.

Rows with the same content so far are handled as one group. A group is a chain of nodes, each "n pieces of length l":

    lengths 6 6 6 3 3 1 in rows of 10:    3 x [6]  ─►  2 x [6, 3] and 1 x [6]  ─►  [6, 3, 1], [6, 3] and [6]

Groups with room for the current length sit on a stack, the fullest on top. That needs no sorting: a group that comes
to fit as lengths fall, or one that was just added to, has less room than any already there.
"""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds, expand
from tokenloom.compiled import kernel


@dataclass(frozen=True)
class Patterns:
    """A packing, as patterns: each is a list of piece lengths, and a run of rows that all have those lengths.

    Pattern p has rows[p]:rows[p + 1] and slots[p]:slots[p + 1]. A slot holds one piece in each of those rows.

    Row r of a pattern takes, for each slot, piece number `first + r * stride` among those of the slot's `length`.
    """

    rows: Ints
    slots: Ints
    length: Ints
    first: Ints
    stride: Ints

    def pieces(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Lists the pieces in these rows, as three arrays.

        They are the place of the piece's row in `rows`, the piece's length, and its number among all pieces of that
        length.
        """
        pattern = np.searchsorted(self.rows, rows, "right") - 1
        row, nth = expand(self.slots[pattern + 1] - self.slots[pattern])
        slot = self.slots[pattern][row] + nth
        return row, self.length[slot], self.first[slot] + (rows - self.rows[pattern])[row] * self.stride[slot]

    def rows_of(self, length: int, numbers: Ints) -> Ints:
        """The inverse of `pieces`: the rows that have these numbers of one length."""
        slots = np.flatnonzero(self.length == length)
        pattern = np.searchsorted(self.slots, slots, "right") - 1
        nth, rest = np.divmod(numbers[:, None] - self.first[slots], self.stride[slots])
        rows = self.rows[pattern] + nth
        return rows[(rest == 0) & (nth >= 0) & (rows < self.rows[pattern + 1])]


def best_fit(histogram: Ints) -> Patterns:
    """Packs pieces into rows by best-fit decreasing. Each row lists its longest piece first.

    `histogram[l]` pieces have length l, and a row holds len(histogram) - 1.
    """
    entries = _pack_histogram(histogram)
    pattern, length, copies, first, rows = entries[np.lexsort((-entries[:, 1], entries[:, 0]))].T
    repeats = rows[np.flatnonzero(np.diff(pattern, prepend=-1))]
    entry, nth = expand(copies)
    slots = bounds(np.bincount(pattern[entry], minlength=len(repeats)))
    return Patterns(bounds(repeats), slots, length[entry], first[entry] + nth, copies[entry])


@kernel
def _pack_histogram(histogram: Ints) -> Ints:
    """The packing as one entry for each length in each pattern.

    An entry is (pattern, length, copies in a row, first piece, rows of the pattern).
    """
    width = len(histogram) - 1
    # Node 0 is the empty row. `rows` counts the rows that end in a node. `waiting[r]` is the last group with room r
    # that is not on the stack yet, and `link` chains it to the others.
    parent = [0]
    length = [0]
    copies = [0]
    rows = [sum(histogram)]  # the method would have numba import SciPy, which takes half a second
    room = [width]
    link = [0]
    waiting = np.zeros(width + 1, np.int64)
    stack = [0]
    for size in range(width, 0, -1):
        # 1. The groups with exactly this much room can now take a piece.
        group = waiting[size]
        while group:
            stack.append(group)
            group = link[group]
        # 2. Fill rows of the fullest group with as many pieces as fit, until none of this length is left.
        left = histogram[size]
        while left:
            group = stack[-1]
            each = min(room[group] // size, left)
            taken = min(rows[group], left // each)
            left -= each * taken
            rows[group] -= taken
            if not rows[group]:
                stack.pop()
            # 3. The filled rows are a new group, which waits unless it has room for another such piece.
            spare = room[group] - each * size
            parent.append(group)
            length.append(size)
            copies.append(each)
            rows.append(taken)
            room.append(spare)
            link.append(waiting[spare])
            if spare >= size:
                stack.append(len(parent) - 1)
            else:
                waiting[spare] = len(parent) - 1

    # 4. Each group that still has rows is a pattern. Walk up its chain, and number the pieces of each length.
    ends = [node for node in range(1, len(parent)) if rows[node]]
    used = np.zeros(width + 1, np.int64)
    found = []
    for pattern, end in enumerate(ends):
        node = end
        while node:
            found.append((pattern, length[node], copies[node], used[length[node]], rows[end]))
            used[length[node]] += copies[node] * rows[end]
            node = parent[node]
    entries = np.empty((len(found), 5), np.int64)
    for i, entry in enumerate(found):
        entries[i] = entry
    return entries
