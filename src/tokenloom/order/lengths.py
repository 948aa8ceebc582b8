"""Layouts for a run whose `seq_len` changes: long rows that are served in parts, and one layout for all lengths."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenloom.arrays import Ints, expand
from tokenloom.errors import TokenloomError
from tokenloom.order.concat import Concat
from tokenloom.order.layout import Layout, Spans, round_up
from tokenloom.order.timetable import Length

_ROW_BITS = 55
"""A run numbers a row by the length that it belongs to, and below that, in so many bits, as its layout does."""


class Parts(Layout):
    """Cuts each long row of `concat` into rows of `seq_len`: row r is part r % parts of long row r // parts.

    Numbers from `rows` on are not in a pass. They stand for the end of a row whose start a shorter length has served.
    With a loss mask a part may have no target.
    """

    can_align = True

    def __init__(self, long: Concat, seq_len: int) -> None:
        super().__init__(replace(long.setting, seq_len=seq_len))
        self.long = long
        self.parts = long.setting.seq_len // seq_len
        self.isolated = long.isolated
        self.many_spans = long.many_spans
        self.steady = long.steady
        self.losses = long.losses
        self.rows = 0
        if long.rows:
            self._last = long.last_length
            self.rows = (long.rows - 1) * self.parts - (-self._last // seq_len)
        if long.even and long.rows:
            self.even = seq_len, (self._last - 1) % seq_len + 1

    def end_of(self, row: int, served: int) -> int:
        """The number that stands for a row without its first `served` inputs."""
        return self.rows + row * self.setting.seq_len + served

    def _extents(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each row's long row, its first input there, and its number of inputs."""
        seq_len = self.setting.seq_len
        size = self.long.setting.seq_len
        longs, starts = np.divmod(np.where(rows < self.rows, rows * seq_len, rows - self.rows), size)
        ends = np.where(longs == self.long.rows - 1, self._last, size)
        return longs, starts, np.minimum(seq_len - starts % seq_len, ends - starts)

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        return self.long.spans_within(passes, *self._extents(rows))

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        if self.even is None:
            return super().measure(passes, rows)
        counts = self._extents(rows)[2]
        return round_up(counts, self.setting.align), counts

    def rows_holding(self, number: int, start: int, stop: int) -> Ints:
        longs, lows, highs = self.long.inputs_holding(number, start, stop).T
        seq_len = self.setting.seq_len
        run, nth = expand(np.where(highs > lows, -(-highs // seq_len) - lows // seq_len, 0))
        return np.unique((longs * self.parts + lows // seq_len)[run] + nth)


class AllLengths(Layout):
    """A source's layouts for all the lengths of a run. The rows that it is asked for at once have one length."""

    can_align = True

    def __init__(self, layouts: list[Layout]) -> None:
        longest = max(layouts, key=lambda layout: layout.setting.seq_len)
        super().__init__(longest.setting)
        first = layouts[0]
        self.layouts = layouts
        self.rows = first.rows
        self.losses = first.losses
        self.isolated = first.isolated
        self.first_input = first.first_input
        self.framing = first.framing
        self.many_spans = any(layout.many_spans for layout in layouts)
        self.steady = all(layout.steady for layout in layouts)

    def spans(self, passes: Ints, rows: Ints) -> Spans:
        layout, own = layout_of(self, rows)
        return layout.spans(passes, own)

    def measure(self, passes: Ints, rows: Ints) -> tuple[Ints, Ints]:
        layout, own = layout_of(self, rows)
        return layout.measure(passes, own)

    def rows_holding(self, number: int, start: int, stop: int) -> Ints | None:
        found = []
        for length, layout in enumerate(self.layouts):
            if (rows := layout.rows_holding(number, start, stop)) is None:
                return None
            found.append(first_row(length) + rows)
        return np.concatenate(found)


def for_lengths(lengths: list[Length], laid_out: Callable[[int], Layout], is_concat: bool) -> Layout:
    """A source's layout for a run with these lengths. `laid_out` gives it for one `seq_len`."""
    if len(lengths) == 1 and lengths[0].seq_len == lengths[0].max_seq_len:
        return laid_out(lengths[0].seq_len)
    laid_out = functools.cache(laid_out)
    layouts = []
    for length in lengths:
        if not is_concat:
            layouts.append(laid_out(length.seq_len))
            continue
        if length.max_seq_len % length.seq_len:
            raise TokenloomError(
                f"seq_len {length.seq_len} does not divide {length.max_seq_len}, the length of the rows that concat "
                f"shuffles. Set max_seq_len to a multiple of every seq_len, such as {_multiple_of_all(lengths)}, or "
                "give the phase restart: true."
            )
        long = laid_out(length.max_seq_len)
        assert isinstance(long, Concat)
        layouts.append(Parts(long, length.seq_len))
    return AllLengths(layouts) if len(layouts) > 1 else layouts[0]


def _multiple_of_all(lengths: list[Length]) -> int:
    return math.lcm(*(length.seq_len for length in lengths))


def first_row(length: int) -> int:
    """The run's number for row 0 of the layouts of its `length`-th Length."""
    return length << _ROW_BITS


def at_length(layout: Layout, length: int) -> Layout:
    """A source's layout for the run's `length`-th Length."""
    return layout.layouts[length] if isinstance(layout, AllLengths) else layout


def layout_of(layout: Layout, rows: Ints) -> tuple[Layout, Ints]:
    """The layout to which some rows of one length belong, and their numbers there."""
    if not isinstance(layout, AllLengths):
        return layout, rows
    length = int(rows[0]) >> _ROW_BITS if len(rows) else 0
    return layout.layouts[length], rows - first_row(length)
