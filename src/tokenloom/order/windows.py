"""layout: windows. One piece of one document in each row. A document's first window may be cropped at its start."""

from collections.abc import Callable, Mapping

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.layout import CachedArray, Layout, Setting, Spans, count_targets, overlapping
from tokenloom.order.pieces import Cutter, named_losses
from tokenloom.order.shuffle import draw, last_hit
from tokenloom.recipe import Crop


class Windows(Layout):
    def __init__(self, setting: Setting, overflow: str, crop: Crop | None) -> None:
        super().__init__(setting)
        self._cutter, self._crop = Cutter(setting, overflow), crop if crop and crop.probability else None
        self._keys = setting.key("crop"), setting.key("crop length")
        self.steady = self._crop is None
        self._table: Mapping[str, CachedArray] | None = None
        inputs = self.documents.tokens - 1
        if self.documents.count == 1 and overflow == "split" and not self.documents.masked:
            # One document needs no table, however long it is.
            self.rows = -(-inputs // setting.seq_len)
            self.losses["documents_split"] = int(self.rows > 1)
            if self.steady:
                self.even = setting.seq_len, inputs - (self.rows - 1) * setting.seq_len
        else:
            self._table = setting.cached(["windows", setting.seq_len, overflow], self._list)
            self.rows, self.losses = len(self._table["start"]), named_losses(self._table["losses"])

    def _list(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """`count` is negative for a document's first window, which saves an array."""
        start, count, size = allocate(self._cutter.most), allocate(self._cutter.most), 0
        for pieces in self._cutter.chunks():
            here = slice(size, size := size + len(pieces.start))
            start[here], count[here] = pieces.start, np.where(pieces.first, -pieces.count, pieces.count)
        return {"start": start[:size], "count": count[:size], "losses": self._cutter.losses}

    def _starts(self, rows: Ints) -> Ints:
        return rows * self.setting.seq_len if self._table is None else self._table["start"][rows]

    def cuts(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The inputs of each window before cropping, and how many are cropped off."""
        if self._table is None:
            seq_len = self.setting.seq_len
            counts, first = np.minimum(seq_len, self.documents.tokens - 1 - rows * seq_len), rows == 0
        else:
            signed = self._table["count"][rows]
            counts, first = np.abs(signed), signed < 0
        cuts = np.zeros_like(counts)
        if self._crop is not None:
            hit = draw(rows, self._keys[0], passes) <= last_hit(self._crop.probability)
            at = np.flatnonzero(first & hit & (counts > self._crop.min_remaining))
            cut = 1 + draw(rows[at], self._keys[1], passes[at]) % (counts[at] - self._crop.min_remaining)
            if self.documents.masked:  # a crop that would leave no target is not made
                cut *= count_targets(self.documents, self._starts(rows[at]) + cut, counts[at] - cut) > 0
            cuts[at] = cut
        return counts, cuts

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        counts, cuts = self.cuts(passes, rows)
        return Spans(np.arange(len(rows)), self._starts(rows) + cuts, counts - cuts)

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        if self._table is not None:
            return overlapping(self._table["start"], self._table["count"], start, stop)
        stop, seq_len = min(stop, self.documents.tokens - 1), self.setting.seq_len
        return np.arange(start // seq_len, -(-stop // seq_len) * (start < stop))

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.documents.masked:
            return super().measure(passes, rows)
        counts, cuts = self.cuts(passes, rows)
        return counts - cuts, counts - cuts
