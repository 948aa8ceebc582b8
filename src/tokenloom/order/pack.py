"""layout: pack. Packs pieces of documents into rows by best fit, isolated from each other."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.compiled import kernel
from tokenloom.order.best_fit import Patterns, best_fit
from tokenloom.order.layout import Layout, LayoutContext, Spans, round_up
from tokenloom.order.permutations import permute
from tokenloom.order.pieces import Cutter, Pieces, named_losses

BLOCK = 4096
"""How many consecutive documents PackInBlocks packs together."""


class Pack(Layout):
    """Packs the whole source at once, for `shuffle: true`.

    A piece's *length* is the positions that it takes: its inputs, an objective's room, and the padding of `align`.
    Pieces of equal length are interchangeable, so each pass fills the same patterns in a new keyed order.
    """

    many_spans = True
    can_align = True

    def __init__(self, setting: LayoutContext, overflow: str) -> None:
        super().__init__(setting)
        self._cutter = Cutter(setting, overflow)
        self._room = setting.cut.room
        self._key = setting.key("pack")
        plan = setting.cached(setting.index_name("pack", overflow), self._plan)
        self._patterns = Patterns(*(plan[field.name][:] for field in dataclasses.fields(Patterns)))
        self._starts = plan["start"]
        self._counts = plan["count"] if setting.align > 1 else None
        self._histogram = plan["histogram"][:]
        self._length_edges = bounds(self._histogram)
        self._pattern_inputs = np.diff(bounds(self._patterns.length)[self._patterns.slots])
        self.rows = int(self._patterns.rows[-1])
        self.losses = named_losses(plan["losses"])

    def _plan(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Builds the cached plan: the patterns, and the pieces' starts sorted by length.

        With `align` a length does not give a piece's number of inputs, so those are listed too.
        """
        # A counting sort in two passes over the documents, so that only the result grows with their number.
        histogram = np.zeros(self.setting.seq_len + 1, np.int64)
        for pieces in self._cutter.chunks():
            histogram += np.bincount(_lengths(pieces, self.setting), minlength=len(histogram))
        places = bounds(histogram)
        names = ["start", "count"] if self.setting.align > 1 else ["start"]
        columns = {name: allocate(int(places[-1])) for name in names}
        free = {name: places.copy() for name in names}
        for pieces in self._cutter.chunks():
            for name, column in columns.items():
                _sort_by_length(getattr(pieces, name), _lengths(pieces, self.setting), free[name], column)
        return vars(best_fit(histogram)) | columns | {"histogram": histogram, "losses": self._cutter.losses}

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        row, lengths, numbers = self._patterns.pieces(rows)
        # A length is at most 2**26, so this gives each length of each pass a permutation of its own.
        numbers = permute(numbers, self._histogram[lengths], self._key, (passes[row] << 27) + lengths)
        at = self._length_edges[lengths] + numbers
        return Spans(row, self._starts[at], lengths - self._room if self._counts is None else self._counts[at])

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        pieces = self._cutter.pieces_holding(start, stop)
        rows = [np.zeros(0, np.int64)]
        for length, at in groups(_lengths(pieces, self.setting)):
            alike = self._starts[self._length_edges[length] : self._length_edges[length + 1]]
            numbers = np.searchsorted(alike, pieces.start[at])
            slots = permute(numbers, len(alike), self._key, np.full(len(numbers), (number << 27) + length), True)
            rows.append(self._patterns.rows_of(length, slots))
        return np.unique(np.concatenate(rows))

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.documents.masked or self._counts is not None:
            return super().measure(passes, rows)
        inputs = self._pattern_inputs[np.searchsorted(self._patterns.rows, rows, "right") - 1]
        return inputs, inputs


class PackInBlocks(Layout):
    """Packs BLOCK documents at a time, the same way in each pass. Rows, and pieces in a row, are in stored order."""

    many_spans = True
    can_align = True

    def __init__(self, setting: LayoutContext, overflow: str) -> None:
        super().__init__(setting)
        self.packed_together = BLOCK
        self._cutter = Cutter(setting, overflow)
        plan = setting.cached(setting.index_name("pack in blocks", overflow), self._plan)
        self._starts = plan["start"]
        self._counts = plan["count"]
        self._edges = plan["edges"]
        self.rows = len(self._edges) - 1
        self.losses = named_losses(plan["losses"])

    def _plan(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Builds the cached plan: each piece's start and count, and the `edges` between the rows' pieces."""
        starts, counts, edges = (allocate(self._cutter.most_pieces + 1) for _ in range(3))
        edges[0] = 0
        size = 0
        rows = 0
        for pieces in self._cutter.chunks(BLOCK):
            if not len(pieces.count):
                continue
            # 1. Pack the block's lengths, and give the slots of each length its pieces in stored order.
            taken = _lengths(pieces, self.setting)
            histogram = np.bincount(taken, minlength=self.setting.seq_len + 1)
            patterns = best_fit(histogram)
            row, lengths, numbers = patterns.pieces(np.arange(patterns.rows[-1]))
            piece = np.argsort(taken, kind="stable")[bounds(histogram)[lengths] + numbers]
            # 2. Sort the rows by their earliest piece, and the pieces within each row.
            earliest = np.minimum.reduceat(piece, bounds(np.bincount(row))[:-1])
            piece = piece[np.lexsort((piece, earliest[row]))]
            # 3. Append them to the plan.
            ends = size + np.cumsum(np.bincount(row)[np.argsort(earliest)])
            edges[rows + 1 : rows + 1 + len(ends)] = ends
            starts[size : ends[-1]] = pieces.start[piece]
            counts[size : ends[-1]] = pieces.count[piece]
            size = int(ends[-1])
            rows += len(ends)
        return {
            "start": starts[:size],
            "count": counts[:size],
            "edges": edges[: rows + 1],
            "losses": self._cutter.losses,
        }

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        firsts = self._edges[rows]
        row, nth = expand(self._edges[rows + 1] - firsts)
        piece = firsts[row] + nth
        return Spans(row, self._starts[piece], self._counts[piece])

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        first = int(self.documents.locate(np.array([start]))[0]) // BLOCK * BLOCK
        starts, lengths = self.documents.spans(np.array([first, min(first + BLOCK, self.documents.count) - 1]))
        # Pieces are in no order within a block, but the blocks are, which is all that a bisection for its ends needs.
        low, high = (bisect.bisect_left(self._starts, edge) for edge in (starts[0], starts[1] + lengths[1]))
        begins = self._starts[low:high]
        pieces = low + np.flatnonzero((begins < stop) & (begins + self._counts[low:high] > start))
        return np.unique(self._edges.searchsorted(pieces, "right") - 1)


def _lengths(pieces: Pieces, setting: LayoutContext) -> Ints:
    """The positions that are set aside for each piece."""
    lengths: Ints = round_up(pieces.count + setting.cut.room, setting.align)
    return lengths


@kernel
def _sort_by_length(values: Ints, lengths: Ints, places: Ints, result: Ints) -> None:
    """One chunk of a counting sort. `places` has the next free place for each length."""
    for i, length in enumerate(lengths):
        result[places[length]] = values[i]
        places[length] += 1
