"""The layout in which each document is one row, and counts as one input and one target."""

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.order.layout import Layout, LayoutContext, Spans


class Single(Layout):
    """Row r is document r, whatever its length."""

    even = 1, 1
    measures_lengths = False

    def __init__(self, setting: LayoutContext) -> None:
        super().__init__(setting)
        self.rows = self.documents.count

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        return Spans(np.arange(len(rows)), *self.documents.spans(rows))

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        return self.documents.locate(np.array([start]))

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        return np.ones_like(rows), np.ones_like(rows)
