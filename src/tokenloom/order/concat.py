"""layout: concat. Documents end to end, cut every seq_len inputs. Each pass starts at another keyed offset."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenloom.arrays import Array, Ints, expand
from tokenloom.errors import TokenloomError
from tokenloom.order.document_order import DocumentOrder, MaskedOrder, PermutedOrder
from tokenloom.order.document_ring import DocumentRing
from tokenloom.order.layout import CachedArray, Layout, LayoutContext, Spans, round_up
from tokenloom.order.permutations import turn
from tokenloom.order.ring import Ring

MOST_PERMUTED = 500_000_000
"""The documents of one source under `shuffle: documents`. Each pass begins by reading the lengths of all."""


class Concat(Layout):
    """Cuts the ring into consecutive rows.

    With a loss mask every pass starts at offset 0, since another would change the number of rows that have a target.
    """

    can_align = True

    def __init__(self, setting: LayoutContext, isolated: bool) -> None:
        super().__init__(setting)
        self.isolated = isolated
        order = _document_order(setting, isolated)
        self._unit = setting.align if isolated else 1
        """Rows start at multiples of this on the ring, so that they cut no document's padding off its inputs."""
        is_plain = self._unit == 1 and not order.varies
        self._ring = Ring(setting.documents, isolated) if is_plain else DocumentRing(setting, isolated, order)
        self.many_spans = isolated or order.varies
        self._key = setting.key("turn") if setting.varies and not self.documents.masked else None
        self._kept: CachedArray | None = None
        self.rows = -(-self._ring.size // setting.seq_len)
        if not self.documents.masked and self._unit == 1:
            self.even = setting.seq_len, self._ring.size - (self.rows - 1) * setting.seq_len
        elif self.documents.masked and self.rows:
            name = setting.index_name("concat of permuted documents" if order.varies else "concat", isolated)
            kept = setting.cached(name, self._rows_with_targets)["rows"]
            self.losses["rows_without_targets"] = self.rows - len(kept)
            self.rows = len(kept)
            self._kept = kept

    def _rows_with_targets(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Builds the cached list of the rows that have a target, which are the same in every pass."""
        every = self._with_all_rows()  # a damaged index is built again when this layout has left rows out already
        count = -(-self._ring.size // self.setting.seq_len)
        kept = allocate(count)
        size = 0
        for first in range(0, count, 1 << 14):
            rows = np.arange(first, min(count, first + (1 << 14)))
            rows = rows[every.measure(np.zeros_like(rows), rows)[1] > 0]
            kept[size : size + len(rows)] = rows
            size += len(rows)
        return {"rows": kept[:size]}

    def _with_all_rows(self) -> "Concat":
        """A copy of this layout that leaves no row out."""
        layout = copy.copy(self)
        layout._kept = None
        return layout

    @property
    def last_length(self) -> int:
        """The places of the ring that its last row takes."""
        return int(self._extents(np.array([self.rows - 1]))[1][0])

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        return self._spans_at(passes, *self._extents(rows))

    def spans_within(self, passes: Ints, rows: Ints, starts: Ints, counts: Ints) -> Spans:
        """The spans of inputs starts:starts + counts of each row, as if those were a row of their own.

        They are clipped to the row's length. A part that starts beyond it has no span. With `align`, starts and counts
        are multiples of it, and count its padding.
        """
        offsets, lengths = self._extents(rows)
        counts = np.minimum(counts, lengths - starts)
        at = np.flatnonzero(counts > 0)
        spans = self._spans_at(passes[at], (offsets + starts)[at], counts[at])
        return replace(spans, row=at[spans.row])

    def _extents(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's offset from its pass's first input, and its number of inputs."""
        offsets = (rows if self._kept is None else self._kept[rows]) * self.setting.seq_len
        return offsets, np.minimum(self.setting.seq_len, self._ring.size - offsets)

    def _spans_at(self, passes: Ints, offsets: Ints, counts: Ints) -> Spans:
        return self._ring.spans(passes, self._turned(passes, offsets), counts)

    def _turned(self, passes: Ints, offsets: Ints) -> Ints:
        """Where on the ring these offsets from the start of a pass lie."""
        if self._key is None:
            return offsets
        if self._unit == 1:
            return turn(offsets, self._ring.size, self._key, passes)
        units, rest = np.divmod(offsets, self._unit)
        return turn(units, self._ring.size // self._unit, self._key, passes) * self._unit + rest

    def inputs_holding(self, number: int, start: int, stop: int) -> Ints:
        """Where pass `number` has the inputs among positions start:stop, which lie in one document.

        The result has a line (row, first input, stop input) for each run of them, in rising order.
        """
        size = self._ring.size
        seq_len = self.setting.seq_len
        offset, count = self._ring.arc(number, start, stop)
        if count <= 0:
            return np.zeros((0, 3), np.int64)
        offset = (offset - int(self._turned(np.array([number]), np.array([0]))[0])) % size
        # The inputs may wrap around the ring's end, which makes a second arc.
        lows = np.array([0, offset])
        highs = np.array([max(0, offset + count - size), min(offset + count, size)])
        edges = np.array([lows // seq_len, -(-highs // seq_len)])
        firsts, ends = edges if self._kept is None else self._kept.searchsorted(edges)
        arc, nth = expand(ends - firsts)
        rows = firsts[arc] + nth
        offsets, lengths = self._extents(rows)
        return np.column_stack([rows, np.maximum(lows[arc] - offsets, 0), np.minimum(highs[arc] - offsets, lengths)])

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        return np.unique(self.inputs_holding(number, start, stop)[:, 0])

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.even is None:
            return super().measure(passes, rows)
        counts = np.where(rows == self.rows - 1, self.even[1], self.even[0])
        return round_up(counts, self.setting.align), counts


def _document_order(setting: LayoutContext, isolated: bool) -> DocumentOrder:
    documents = setting.documents
    if setting.shuffle != "documents" or not setting.varies or documents.count == 1:
        return DocumentOrder()
    if documents.count > MOST_PERMUTED:
        raise TokenloomError(
            f'Source "{setting.name}": shuffle: documents takes at most {MOST_PERMUTED:,} documents in a source, and '
            f"this has {documents.count:,}. Divide its files among several sources, or set shuffle: true."
        )
    return MaskedOrder(setting, isolated) if documents.masked else PermutedOrder(setting)
