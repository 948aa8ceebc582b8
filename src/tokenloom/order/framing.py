"""The part of an objective that acts on lengths: how documents are cut, and each piece's inputs and targets."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import ClassVar

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.order.layout import Build, CachedArray, Cut, Layout, LayoutContext, Spans, round_up
from tokenloom.order.permutations import draw
from tokenloom.order.seeds import row_seeds
from tokenloom.order.stream import Rows


class DrawnPieces:
    """The pieces of some rows, as parallel arrays. What costs a look-up is worked out when it is first asked for."""

    def __init__(self, layout: Layout, passes: Ints, rows: Ints) -> None:
        self._layout = layout
        self._passes = passes
        self._rows = rows
        spans = layout.spans(passes, rows)
        self.row = spans.row
        self.start = spans.start
        self.count = spans.count
        """The stored tokens that the cut gives each piece."""
        self.edges = bounds(np.bincount(spans.row, minlength=len(rows)))
        """Row r has pieces edges[r]:edges[r + 1]."""

    @functools.cached_property
    def seed(self) -> Ints:
        """A number below 2**63 for each piece, from its row's seed and its place in the row."""
        zeros = np.zeros_like(self._rows)
        seeds = row_seeds([self._layout], Rows(zeros, self._passes, self._rows, zeros, zeros))
        places = np.arange(len(self.row)) - self.edges[self.row]
        return draw(places, self._layout.setting.key("objective"), seeds[self.row])

    @property
    def is_first(self) -> Array:
        """Whether each piece starts its document."""
        return self.start == self._documents[0] + self._layout.setting.cut.skip_first

    @property
    def is_last(self) -> Array:
        """Whether each piece ends its document."""
        starts, lengths = self._documents
        return self.start + self.count == starts + lengths - self._layout.setting.cut.skip_last

    @functools.cached_property
    def _documents(self) -> tuple[Ints, Ints]:
        documents = self._layout.documents
        return documents.spans(documents.locate(self.start))


class Framing(ABC):
    """What the order knows of an objective. It reads no token, so shares and seeks stay exact."""

    name: ClassVar[str]
    predicts_next: ClassVar[bool] = True
    """Whether each target is the next input. If not, it is about its own position, and `labels` are not shifted."""
    cut: Cut
    steady = True
    """Whether a piece's number of targets is the same in every draw."""

    @abstractmethod
    def measure(self, pieces: DrawnPieces) -> tuple[Ints, Ints]:
        """Each piece's inputs and targets. The inputs are no fewer than the tokens read, and fit the cut's room."""

    def reach(self, pieces: DrawnPieces) -> tuple[Ints | int, Ints | int]:
        """How many of the tokens that the cut skips are read with each piece: before it, and after it."""
        return 0, 0


@dataclass(frozen=True)
class FramedSpans(Spans):
    """Spans with what their objective has drawn. Each takes `inputs` positions, of which stored tokens fill `count`."""

    inputs: Ints
    targets: Ints
    pieces: DrawnPieces

    @property
    def size(self) -> Ints:
        return self.inputs


class FramedLayout(Layout):
    """A layout of isolated pieces, cut and measured as an objective says."""

    framing: Framing
    can_align = True

    def __init__(self, setting: LayoutContext, framing: Framing, make: Callable[[LayoutContext], Layout]) -> None:
        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            return setting.cached([what, astuple(framing.cut)], build)

        if setting.align > 1 and not framing.predicts_next:
            raise TokenloomError(
                f'Source "{setting.name}": with objective: {framing.name} a token attends to later ones, so the '
                "padding of align would change the loss. Remove one of the two."
            )
        super().__init__(replace(setting, cut=framing.cut, cached=cached))
        self.framing = framing
        self._inner = inner = make(self.setting)
        self.rows = inner.rows
        self.many_spans = inner.many_spans
        self.packed_together = inner.packed_together
        self.losses = inner.losses
        self.steady = framing.steady

    def spans(self, passes: Ints, rows: Ints) -> FramedSpans:
        pieces = DrawnPieces(self._inner, passes, rows)
        before, after = self.framing.reach(pieces)
        counts = pieces.count + before + after
        return FramedSpans(pieces.row, pieces.start - before, counts, *self.framing.measure(pieces), pieces)

    def rows_holding(self, number: int, start: int, stop: int) -> Ints | None:
        return self._inner.rows_holding(number, start, stop)

    def _measure_spans(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        pieces = DrawnPieces(self._inner, passes, rows)
        inputs, targets = self.framing.measure(pieces)
        lengths = round_up(inputs, self.setting.align)
        return np.add.reduceat(lengths, pieces.edges[:-1]), np.add.reduceat(targets, pieces.edges[:-1])
