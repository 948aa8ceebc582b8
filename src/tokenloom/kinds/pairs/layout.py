"""The layout of kind: pairs. One pair in each row, as two spans: the chosen side, then the rejected one."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.layout import Layout, LayoutContext, Spans, TooLong, count_targets, overlapping
from tokenloom.order.layouts import LayoutOptions
from tokenloom.order.pieces import LOSSES, named_losses


class PairLayout(Layout):
    """Each side has a row of seq_len to itself. A pair is kept or left out whole."""

    def __init__(self, setting: LayoutContext, overflow: str) -> None:
        super().__init__(setting)
        self._overflow = overflow
        table = setting.cached(["pairs", setting.seq_len, overflow], self._list)
        self._starts, self._counts = table["start"], table["count"]
        self.rows, self.losses = len(self._starts) // 2, named_losses(table["losses"])

    def _list(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        documents, seq_len = self.documents, self.setting.seq_len
        kept_starts, kept_counts, size = allocate(2 * documents.count), allocate(2 * documents.count), 0
        losses = dict.fromkeys(LOSSES, 0)
        for first in range(0, documents.count, 1 << 16):
            numbers = np.arange(first, min(first + (1 << 16), documents.count))
            (start, length), divide = documents.spans(numbers), documents.column("divide", numbers)
            starts, counts = np.column_stack([start, start + divide]), np.column_stack([divide, length - divide]) - 1
            long = (counts > seq_len).any(axis=1)
            if long.any() and self._overflow == "error":
                raise TooLong(int(numbers[long][0]), int(counts[long][0].max()) + 1)
            if self._overflow == "truncate":
                losses["documents_truncated"] += int(long.sum())
                losses["tokens_lost"] += int(np.maximum(0, counts - seq_len).sum())
                counts = np.minimum(counts, seq_len)
            else:
                losses["documents_dropped"] += int(long.sum())
                losses["tokens_lost"] += int(length[long].sum())
                starts, counts = starts[~long], counts[~long]
            useful = count_targets(documents, starts.reshape(-1), counts.reshape(-1)).reshape(-1, 2).all(axis=1)
            losses["pieces_without_targets"] += int((~useful).sum())
            here = slice(size, size := size + 2 * int(useful.sum()))
            kept_starts[here], kept_counts[here] = starts[useful].reshape(-1), counts[useful].reshape(-1)
        return {"start": kept_starts[:size], "count": kept_counts[:size], "losses": np.array(list(losses.values()))}

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        sides = _sides(rows)
        return Spans(np.arange(len(rows)).repeat(2), self._starts[sides], self._counts[sides])

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        return np.unique(overlapping(self._starts, self._counts, start, stop) // 2)

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The inputs of the longer side, and the targets of both."""
        return self._counts[_sides(rows)].reshape(-1, 2).max(axis=1), super().measure(passes, rows)[1]


class PairOptions(LayoutOptions):
    """Only `overflow` is the user's to choose."""

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        return PairLayout(setting, self.overflow)


def _sides(rows: Ints) -> Ints:
    """The places of both sides of each pair in the table."""
    return (2 * rows[:, None] + np.arange(2)).reshape(-1)
