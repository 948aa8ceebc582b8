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
        table = setting.cached(["pairs", setting.seq_len, overflow], self._build_table)
        self._starts = table["start"]
        self._counts = table["count"]
        self.rows = len(self._starts) // 2
        self.losses = named_losses(table["losses"])

    def _build_table(self, allocate: Callable[[int], Array]) -> dict[str, Array]:
        """Lists the start and the input count of both sides of every pair that is kept, and counts the losses."""
        documents = self.documents
        seq_len = self.setting.seq_len
        kept_starts = allocate(2 * documents.count)
        kept_counts = allocate(2 * documents.count)
        size = 0
        losses = dict.fromkeys(LOSSES, 0)
        for first in range(0, documents.count, 1 << 16):
            # 1. Cut each document into its two sides.
            numbers = np.arange(first, min(first + (1 << 16), documents.count))
            start, length = documents.spans(numbers)
            chosen_length = documents.column("divide", numbers)
            starts = np.column_stack([start, start + chosen_length])
            counts = np.column_stack([chosen_length, length - chosen_length]) - 1
            # 2. Apply `overflow` to pairs with a side that is too long.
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
                starts = starts[~long]
                counts = counts[~long]
            # 3. Keep the pairs that have a target on both sides.
            has_targets = count_targets(documents, starts.reshape(-1), counts.reshape(-1)).reshape(-1, 2).all(axis=1)
            losses["pieces_without_targets"] += int((~has_targets).sum())
            here = slice(size, size + 2 * int(has_targets.sum()))
            size = here.stop
            kept_starts[here] = starts[has_targets].reshape(-1)
            kept_counts[here] = counts[has_targets].reshape(-1)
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
    """The layout options of pairs, of which the user chooses only `overflow`."""

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        return PairLayout(setting, self.overflow)


def _sides(rows: Ints) -> Ints:
    """The places of both sides of each pair in the table."""
    return (2 * rows[:, None] + np.arange(2)).reshape(-1)
