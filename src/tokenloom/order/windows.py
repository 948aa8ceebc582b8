"""layout: windows. One piece of one document in each row. A document's first window may be cropped at its start."""

from collections.abc import Callable, Mapping

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.layout import CachedArray, Layout, LayoutContext, Spans, count_targets, overlapping, round_up
from tokenloom.order.permutations import draw, draw_threshold
from tokenloom.order.pieces import Cutter, named_losses
from tokenloom.recipe import Crop


class Windows(Layout):
    """Row r is piece r. With `crop`, each pass cuts a keyed number of inputs off some documents' first pieces."""

    can_align = True

    def __init__(self, setting: LayoutContext, overflow: str, crop: Crop | None) -> None:
        super().__init__(setting)
        self._cutter = Cutter(setting, overflow)
        self._crop = crop if crop and crop.probability else None
        self._crop_key = setting.key("crop")
        self._length_key = setting.key("crop length")
        self.steady = self._crop is None
        self._table: Mapping[str, CachedArray] | None = None
        self._inputs = inputs = max(0, setting.cut.inputs(self.documents.tokens))
        is_long = self.documents.tokens > setting.cut.longest(setting.seq_len)
        self._stride = setting.cut.stride(setting.seq_len) if is_long else setting.seq_len
        if self.documents.count == 1 and overflow == "split" and not self.documents.masked:
            # One document needs no table, however long it is.
            self.rows = -(-inputs // self._stride)
            self.losses["documents_split"] = int(self.rows > 1)
            if self.steady:
                self.even = self._stride, inputs - (self.rows - 1) * self._stride
        else:
            self._table = setting.cached(["windows", setting.seq_len, overflow], self._build_table)
            self.rows = len(self._table["start"])
            self.losses = named_losses(self._table["losses"])

    def _build_table(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Builds the cached table of windows. `count` is negative for a document's first, which saves an array."""
        start = allocate(self._cutter.most_pieces)
        count = allocate(self._cutter.most_pieces)
        size = 0
        for pieces in self._cutter.chunks():
            here = slice(size, size + len(pieces.start))
            size = here.stop
            start[here] = pieces.start
            count[here] = np.where(pieces.first, -pieces.count, pieces.count)
        return {"start": start[:size], "count": count[:size], "losses": self._cutter.losses}

    def _starts(self, rows: Ints) -> Ints:
        if self._table is None:
            return self.setting.cut.skip_first + rows * self._stride
        return self._table["start"][rows]

    def cuts(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The inputs of each window before cropping, and how many are cropped off."""
        if self._table is None:
            counts = np.minimum(self._stride, self._inputs - rows * self._stride)
            first = rows == 0
        else:
            signed = self._table["count"][rows]
            counts = np.abs(signed)
            first = signed < 0
        cuts = np.zeros_like(counts)
        if self._crop is not None:
            hit = draw(rows, self._crop_key, passes) <= draw_threshold(self._crop.probability)
            at = np.flatnonzero(first & hit & (counts > self._crop.min_remaining))
            cut = 1 + draw(rows[at], self._length_key, passes[at]) % (counts[at] - self._crop.min_remaining)
            if self.documents.masked:  # a crop that would leave no target is not made
                keeps_target = count_targets(self.documents, self._starts(rows[at]) + cut, counts[at] - cut) > 0
                cut = np.where(keeps_target, cut, 0)
            cuts[at] = cut
        return counts, cuts

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        counts, cuts = self.cuts(passes, rows)
        return Spans(np.arange(len(rows)), self._starts(rows) + cuts, counts - cuts)

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        if self._table is not None:
            return overlapping(self._table["start"], self._table["count"], start, stop)
        start = max(0, start - self.setting.cut.skip_first)
        stop = min(stop - self.setting.cut.skip_first, self._inputs)
        if start >= stop:
            return np.zeros(0, np.int64)
        return np.arange(start // self._stride, -(-stop // self._stride))

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.documents.masked:
            return super().measure(passes, rows)
        counts, cuts = self.cuts(passes, rows)
        return round_up(counts - cuts, self.setting.align), counts - cuts
