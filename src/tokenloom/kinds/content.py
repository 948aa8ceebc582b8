"""Where the text of a shard's documents lies, for those who compare documents by their words."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds, expand


@dataclass(frozen=True)
class Content:
    """A document's text is that of its spans of tokens, and then its string, with spaces between them."""

    spans: Ints
    """(start, stop) in the shard's tokens, document after document. None is empty."""
    edges: Ints
    """Document d has spans[edges[d]:edges[d + 1]]."""
    strings: Callable[[Ints], list[str]] | None = None
    """Gives, for each of some documents, its text that is not stored as tokens."""

    @classmethod
    def of_parts(cls, offsets: Ints, lengths: Ints, strings: Callable[[Ints], list[str]] | None = None) -> "Content":
        """Each document starts with parts of these lengths, for which `lengths` has a row."""
        stops = offsets[:-1, None] + np.cumsum(lengths, axis=1)
        filled = lengths != 0
        return cls(np.column_stack([(stops - lengths)[filled], stops[filled]]), bounds(filled.sum(axis=1)), strings)

    @classmethod
    def of_all_tokens(cls, offsets: Ints) -> "Content":
        return cls(np.lib.stride_tricks.sliding_window_view(offsets, 2), np.arange(len(offsets)))

    def spans_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """The spans of these documents, and how many each has."""
        counts = self.edges[rows + 1] - self.edges[rows]
        owner, place = expand(counts)
        return self.spans[self.edges[rows][owner] + place], counts

    def lies_within(self, offsets: Ints) -> bool:
        """Whether each span is a part of its document."""
        counts = np.diff(self.edges)
        if len(self.edges) != len(offsets) or self.edges[-1] != len(self.spans) or (counts < 0).any():
            return False
        starts, stops = self.spans.T
        inside = (np.repeat(offsets[:-1], counts) <= starts) & (stops <= np.repeat(offsets[1:], counts))
        return bool((inside & (starts < stops)).all())
