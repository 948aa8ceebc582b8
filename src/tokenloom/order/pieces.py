"""Cuts documents into the pieces that `pack` and `windows` place: each fits in a row and has a target."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, expand
from tokenloom.order.layout import CachedArray, Setting, TooLong, count_targets, overlapping

LOSSES = ("documents_split", "documents_truncated", "documents_dropped", "tokens_lost", "pieces_without_targets")


@dataclass(frozen=True)
class Pieces:
    start: Ints
    count: Ints
    first: Array
    """Whether the piece starts its document."""


class Cutter:
    def __init__(self, setting: Setting, overflow: str) -> None:
        self._documents, self._seq_len, self._overflow = setting.documents, setting.seq_len, overflow
        self.losses = np.zeros(len(LOSSES), np.int64)
        """As of the last complete `chunks`."""
        self.most = self._documents.count + (self._documents.tokens // self._seq_len if overflow == "split" else 0)
        """There are no more pieces than this."""

    def chunks(self, size: int = 1 << 16) -> Iterator[Pieces]:
        """The pieces of `size` documents at a time, in stored order."""
        self.losses[:] = 0
        for first in range(0, self._documents.count, size):
            yield self._cut(np.arange(first, min(first + size, self._documents.count)))

    def pieces_holding(self, start: int, stop: int) -> Pieces:
        """Those with an input among these positions of one document."""
        losses = self.losses
        self.losses = losses.copy()  # the layout may still hold the array
        pieces = self._cut(self._documents.locate(np.array([start])))
        self.losses = losses
        at = overlapping(pieces.start, pieces.count, start, stop)
        return Pieces(pieces.start[at], pieces.count[at], pieces.first[at])

    def _cut(self, numbers: Ints) -> Pieces:
        starts, lengths = self._documents.spans(numbers)
        counts, first, seq_len = lengths - 1, np.ones(len(numbers), bool), self._seq_len
        long = counts > seq_len
        if over := int(long.sum()):
            if self._overflow == "error":
                raise TooLong(int(numbers[long][0]), int(lengths[long][0]))
            if self._overflow == "split":
                self.losses[0] += over
                owner, nth = expand(np.maximum(1, -(-counts // seq_len)))
                starts, first = starts[owner] + nth * seq_len, nth == 0
                counts = np.minimum(counts[owner] - nth * seq_len, seq_len)
            elif self._overflow == "truncate":
                self.losses[[1, 3]] += over, int((counts[long] - seq_len).sum())
                counts = np.minimum(counts, seq_len)
            else:
                self.losses[[2, 3]] += over, int(lengths[long].sum())
                starts, counts, first = starts[~long], counts[~long], first[~long]
        useful = count_targets(self._documents, starts, counts) > 0
        if useful.all():
            return Pieces(starts, counts, first)
        self.losses[4] += int((~useful).sum())
        return Pieces(starts[useful], counts[useful], first[useful])


def named_losses(losses: CachedArray) -> dict[str, int]:
    return dict(zip(LOSSES, losses[:].tolist(), strict=True))
