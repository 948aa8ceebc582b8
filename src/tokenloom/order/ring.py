"""A source's inputs as a ring, from which `concat` and `random` cut their rows."""

import numpy as np

from tokenloom.arrays import Ints, expand
from tokenloom.order.layout import Documents, Spans


class Ring:
    """A source's inputs end to end, with the last followed by the first. An *offset* counts inputs along it.

    Every token is an input, and the target of the very last is the very first. With `isolated`, the last token of each
    document is left out. This ring is the same in every pass.
    """

    def __init__(self, documents: Documents, isolated: bool) -> None:
        self._documents = documents
        self._skipped_per_document = int(isolated)
        self.size = documents.tokens - self._skipped_per_document * documents.count

    def _arcs(self, offsets: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
        """Splits each row that wraps around the ring's end in two. Returns each arc's row, offset and count."""
        row = np.arange(len(offsets))
        if len(wrapped := np.flatnonzero(offsets + counts > self.size)):
            room = self.size - offsets[wrapped]
            row = np.sort(np.concatenate([row, wrapped]), kind="stable")  # at least twice as fast as with `expand`
            offsets = offsets[row]
            counts = counts[row]
            firsts = wrapped + np.arange(len(wrapped))
            counts[firsts] = room
            offsets[firsts + 1] = 0
            counts[firsts + 1] -= room
        return row, offsets, counts

    def spans(self, passes: Ints, offsets: Ints, counts: Ints) -> Spans:
        """The spans of the rows that have `counts` inputs from these offsets. No row is longer than the ring."""
        row, offsets, counts = self._arcs(offsets, counts)
        if not self._skipped_per_document:
            return Spans(row, offsets, counts)
        # Split each arc at the documents' edges. An offset plus its document's number is a position, since each
        # earlier document has one token that is no input.
        first = self._documents.locate(offsets, 1)
        arc, nth = expand(self._documents.locate(offsets + counts - 1, 1) - first + 1)
        numbers = first[arc] + nth
        starts, lengths = self._documents.spans(numbers)
        begin = np.maximum(starts, offsets[arc] + numbers)
        count = np.minimum(starts + lengths - 1, (offsets + counts)[arc] + numbers) - begin
        return Spans(row[arc][count > 0], begin[count > 0], count[count > 0])

    def arc(self, number: int, start: int, stop: int) -> tuple[int, int]:
        """The first offset in pass `number`, and the count, of the inputs at one document's positions start:stop."""
        if not self._skipped_per_document:
            return start, stop - start
        document = self._documents.locate(np.array([start]))
        last = int(np.add(*self._documents.spans(document))[0]) - 1
        return start - int(document[0]), min(stop, last) - start

    def to_next_document(self, offsets: Ints) -> Ints:
        """How far it is from each offset to the start of a document: 0 where one starts there."""
        numbers = self._documents.locate(offsets, self._skipped_per_document)
        starts, lengths = self._documents.spans(numbers)
        inside = offsets - (starts - self._skipped_per_document * numbers)
        return np.where(inside == 0, 0, lengths - self._skipped_per_document - inside)
