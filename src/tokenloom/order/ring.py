"""A source's inputs as a ring, from which `concat` and `random` cut their rows."""

import numpy as np

from tokenloom.arrays import Ints, expand
from tokenloom.order.layout import Documents, Spans


class Ring:
    """Joined, every token is an input, and the last one's target is the first. Isolated, a document's last is not."""

    def __init__(self, documents: Documents, isolated: bool) -> None:
        self._documents, self._less = documents, int(isolated)
        self.size = documents.tokens - self._less * documents.count

    def spans(self, offsets: Ints, counts: Ints) -> Spans:
        """The rows that start at these offsets. None is longer than the ring."""
        row = np.arange(len(offsets))
        if len(wrapped := np.flatnonzero(offsets + counts > self.size)):
            room = self.size - offsets[wrapped]
            row = np.sort(np.concatenate([row, wrapped]), kind="stable")  # at least twice as fast as with `expand`
            offsets, counts, firsts = offsets[row], counts[row], wrapped + np.arange(len(wrapped))
            counts[firsts], offsets[firsts + 1] = room, 0
            counts[firsts + 1] -= room
        if not self._less:
            return Spans(row, offsets, counts)
        first = self._documents.locate(offsets, 1)
        arc, nth = expand(self._documents.locate(offsets + counts - 1, 1) - first + 1)
        numbers = first[arc] + nth
        starts, lengths = self._documents.spans(numbers)
        begin = np.maximum(starts, offsets[arc] + numbers)
        count = np.minimum(starts + lengths - 1, (offsets + counts)[arc] + numbers) - begin
        return Spans(row[arc][count > 0], begin[count > 0], count[count > 0])

    def arc(self, start: int, stop: int) -> tuple[int, int]:
        """The offset and the number of the inputs among these positions of one document."""
        if not self._less:
            return start, stop - start
        number = self._documents.locate(np.array([start]))
        last = int(np.add(*self._documents.spans(number))[0]) - 1
        return start - int(number[0]), min(stop, last) - start

    def to_next_document(self, offsets: Ints) -> Ints:
        """How far it is from each offset to the start of a document: 0 where one starts there."""
        numbers = self._documents.locate(offsets, self._less)
        starts, lengths = self._documents.spans(numbers)
        inside = offsets - (starts - self._less * numbers)
        return np.where(inside == 0, 0, lengths - self._less - inside)
