"""Cuts documents into the pieces that `pack` and `windows` place: each fits in a row and has a target."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, expand
from tokenloom.order.layout import CachedArray, Conversations, LayoutContext, TooLong, count_targets, overlapping

LOSSES = ("documents_split", "documents_truncated", "documents_dropped", "tokens_lost", "pieces_without_targets")
"""The names of the counters in `Cutter.losses`, in their order."""
_SPLIT, _TRUNCATED, _DROPPED, _TOKENS_LOST, _WITHOUT_TARGETS = range(len(LOSSES))


@dataclass(frozen=True)
class Pieces:
    """Pieces as parallel arrays: the position of each one's first input, and its number of inputs."""

    start: Ints
    count: Ints
    first: Array
    """Whether the piece starts its document."""


class Cutter:
    """Cuts a source's documents into pieces as `overflow` says, and counts what that loses."""

    def __init__(self, setting: LayoutContext, overflow: str) -> None:
        self._documents = setting.documents
        self._skips = setting.cut
        self._longest = setting.cut.longest(setting.seq_len)
        self._stride = setting.cut.stride(setting.seq_len)
        self._overflow = overflow
        self.losses = np.zeros(len(LOSSES), np.int64)
        """The counters of LOSSES, as of the last complete run of `chunks`."""
        self.most_pieces = self._documents.count
        """An upper bound on the number of pieces."""
        if overflow == "split":
            self.most_pieces += self._documents.tokens // self._stride

    def chunks(self, size: int = 1 << 16) -> Iterator[Pieces]:
        """The pieces of `size` documents at a time, in stored order."""
        self.losses[:] = 0
        for first in range(0, self._documents.count, size):
            yield self._cut(np.arange(first, min(first + size, self._documents.count)), self.losses)

    def pieces_holding(self, start: int, stop: int) -> Pieces:
        """The pieces with an input among positions start:stop, which lie in one document."""
        pieces = self._cut(self._documents.locate(np.array([start])), np.zeros_like(self.losses))
        at = overlapping(pieces.start, pieces.count, start, stop)
        return Pieces(pieces.start[at], pieces.count[at], pieces.first[at])

    def _cut(self, numbers: Ints, losses: Ints) -> Pieces:
        """The pieces of these documents. Adds what is lost to `losses`."""
        starts, lengths = self._documents.spans(numbers)
        starts = starts + self._skips.skip_first
        counts = self._skips.inputs(lengths)
        first = np.ones(len(numbers), bool)
        stride = self._stride
        long = lengths > self._longest
        if over := int(long.sum()):
            if self._overflow == "error":
                raise TooLong(int(numbers[long][0]), int(lengths[long][0]))
            if self._overflow == "split":
                losses[_SPLIT] += over
                owner, nth = expand(np.where(long, -(-counts // stride), 1))
                starts = starts[owner] + nth * stride
                first = nth == 0
                counts = np.where(long[owner], np.minimum(counts[owner] - nth * stride, stride), counts[owner])
            elif self._overflow == "truncate":
                losses[_TRUNCATED] += over
                losses[_TOKENS_LOST] += int((counts[long] - stride).sum())
                counts = np.where(long, stride, counts)
            elif self._overflow == "turns":
                assert isinstance(self._documents, Conversations)
                kept = lengths.copy()
                kept[long] = self._documents.last_answer_ends(numbers[long], self._longest)
                fits = kept > 0
                losses[_TRUNCATED] += int((long & fits).sum())
                losses[_DROPPED] += int((~fits).sum())
                losses[_TOKENS_LOST] += int((lengths - kept).sum())
                starts = starts[fits]
                counts = self._skips.inputs(kept[fits])
                first = first[fits]
            else:
                losses[_DROPPED] += over
                losses[_TOKENS_LOST] += int(lengths[long].sum())
                starts = starts[~long]
                counts = counts[~long]
                first = first[~long]
        useful = count_targets(self._documents, starts, counts) > 0
        if useful.all():
            return Pieces(starts, counts, first)
        losses[_WITHOUT_TARGETS] += int((~useful).sum())
        return Pieces(starts[useful], counts[useful], first[useful])


def named_losses(losses: CachedArray) -> dict[str, int]:
    """The counters of a Cutter, by name."""
    return dict(zip(LOSSES, losses[:].tolist(), strict=True))
