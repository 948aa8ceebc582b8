"""Counts what any steps of a run hold, from lengths and mask runs, without making their batches.

A *tally* has a line for each source, a last one for empty rows, and the columns below. Tallies add and subtract.
"""

import functools
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Ints, groups
from tokenloom.inspect.plan_places import Places, rows_of_mix, rows_of_mixes
from tokenloom.order.layout import Layout
from tokenloom.order.lengths import at_length, layout_of
from tokenloom.order.run import Run, Stretch
from tokenloom.order.shuffles import Unshuffled
from tokenloom.order.stream import EMPTY, Rows, Stream
from tokenloom.order.windows import Windows

ROWS, POSITIONS, INPUTS, TARGETS, CROPPED_ROWS, CROPPED_TOKENS = range(6)
# Rows in memory at once.
CHUNK = 1 << 16

Progress = Callable[[int], object]
"""A callback that gets each count of rows that had to be visited one by one."""


class Tallies:
    """Tallies any steps of a run whose rows have `sides` sequences each."""

    def __init__(self, run: Run, sides: int, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self._of_stream = functools.cache(lambda stream: _StreamTallies(self, stream, progress))
        self._crops = {source for source, layout in enumerate(run.layouts) if _crops(at_length(layout, 0))}
        self._sides = sides

    def zero(self) -> Ints:
        return np.zeros((len(self._run.names) + 1, 6), np.int64)

    def of_steps(self, first: int, end: int) -> Ints:
        """The tally of steps first:end."""
        if self._run.recipe.bucket is not None:
            return self._of_buckets(first, end)
        tally = self.zero()
        for last, start, stop in rows_of_mixes(self._run, first, end):
            tally += self._of_mix(last, start, min(stop, last.stop))
            empty = max(0, stop - last.stop)
            tally[EMPTY, [ROWS, POSITIONS]] += empty, empty * last.seq_len * self._sides
        return tally

    def of_dropped(self, stretch: Stretch) -> Ints:
        """The tally of the rows after the stretch's last step, which `drop_last` leaves out."""
        return self._of_mix(stretch, stretch.start + (stretch.end - stretch.first) * stretch.batch_size, stretch.stop)

    def of_rows(self, rows: Rows, widths: Ints | int) -> Ints:
        """The tally of these rows, each padded to its width."""
        tally = self.zero()
        for column, values in ((ROWS, 1), (POSITIONS, widths), (INPUTS, rows.length), (TARGETS, rows.targets)):
            np.add.at(tally[:, column], rows.source, values)
        tally[:, POSITIONS] *= self._sides
        for source, at in groups(rows.source) if self._crops or self._sides > 1 else ():
            if self._sides > 1 and source != EMPTY:  # a row's length is only that of its longest side
                tally[source, INPUTS] = self._run.layouts[source].spans(rows.passes[at], rows.row[at]).count.sum()
            elif source in self._crops:
                layout, own = layout_of(self._run.layouts[source], rows.row[at])
                assert isinstance(layout, Windows)
                cuts = layout.cuts(rows.passes[at], own)[1]
                tally[source, [CROPPED_ROWS, CROPPED_TOKENS]] = np.count_nonzero(cuts), cuts.sum()
        for source, at in groups(rows.source) if self._run.recipe.align > 1 else ():
            if source != EMPTY:
                tally[source, INPUTS] -= self._run.layouts[source].total_padding(rows.passes[at], rows.row[at])
        self._progress(len(rows))
        return tally

    def _of_mix(self, stretch: Stretch, start: int, stop: int) -> Ints:
        """The tally of rows start:stop of a mix."""
        tally = self.zero()
        for part in rows_of_mix(stretch, start, stop):
            if isinstance(part, Rows):
                tally += self.of_rows(part, stretch.seq_len)
            else:
                tally += self._of_stream(part.stream).between(part.start, part.stop)
        return tally

    def _of_buckets(self, first: int, end: int) -> Ints:
        """Tallies steps first:end by replaying them, since under `bucket` a width depends on a whole group."""
        tally = self.zero()
        while first < end:
            size = self._run.stretch(first).batch_size
            steps = self._run.plan(first, min(CHUNK, (end - first) * size))
            low = first - steps.first
            high = min(end, steps.end) - steps.first
            tally += self.of_rows(steps.rows[low * size : high * size], np.repeat(steps.widths[low:high], size))
            first = steps.end
        return tally


class _StreamTallies:
    """The tally of any places of one stream, with every row `seq_len` wide."""

    def __init__(self, tallies: Tallies, stream: Stream, progress: Progress) -> None:
        self._tallies = tallies
        self._stream = stream
        self._progress = progress
        self._steady = all(layout.steady for layout in stream.layouts)
        self._even = all(layout.even and not layout.documents.masked for layout in stream.layouts)

    def between(self, start: int, stop: int) -> Ints:
        """The tally of places start:stop: a partial pass at each end, and the whole passes between them."""
        whole, ends = Places(self._stream, start, stop).passes()
        tally = sum((self._within_pass(end.start, end.stop) for end in ends), self._tallies.zero())
        if not whole:
            return tally
        if self._steady:
            return tally + len(whole) * self._whole_pass
        size = self._stream.size
        return tally + self._replay(whole.start * size, whole.stop * size, shuffled=False)

    @functools.cached_property
    def _whole_pass(self) -> Ints:
        size = self._stream.size
        return self._of_even_rows(0, size) if self._even else self._replay(0, size, shuffled=False)

    def _within_pass(self, start: int, stop: int) -> Ints:
        return self._of_even_rows(start, stop) if self._even else self._replay(start, stop, shuffled=True)

    def _replay(self, start: int, stop: int, shuffled: bool) -> Ints:
        """Tallies places row by row. Whole passes hold the same rows in any order, and unshuffled is fastest."""
        tally = self._tallies.zero()
        for chunk in Places(self._stream, start, stop).chunks(CHUNK):
            tally += self._tallies.of_rows(self._stream.rows(*chunk, shuffled), self._stream.seq_len)
        return tally

    def _of_even_rows(self, start: int, stop: int) -> Ints:
        """Tallies places of one pass by arithmetic, where all rows of a source but its last are alike.

        The inverse permutation says whether each last row is among them.
        """
        stream = self._stream
        pass_number, low = divmod(start, stream.size)
        high = low + stop - start
        rows = self._rows_of_sources(pass_number, low, high)
        places = stream.order(np.full(len(rows), pass_number), stream.edges[1:] - 1, inverse=True)
        usual, last = np.array([layout.even for layout in stream.layouts]).T
        targets = rows * usual - ((low <= places) & (places < high)) * (usual - last)
        tally = self._tallies.zero()
        tally[stream.sources, : TARGETS + 1] = np.column_stack([rows, rows * stream.seq_len, targets, targets])
        return tally

    def _rows_of_sources(self, pass_number: int, low: int, high: int) -> Ints:
        """How many of the places low:high of a pass each source has."""
        stream = self._stream
        if len(stream.layouts) == 1 or isinstance(stream.shuffle, Unshuffled):
            return np.diff(np.minimum(np.maximum(stream.edges, low), high))
        if 2 * (high - low) > stream.size:
            outside = self._rows_of_sources(pass_number, 0, low) + self._rows_of_sources(pass_number, high, stream.size)
            return np.diff(stream.edges) - outside
        before = np.zeros_like(stream.edges)
        for start, stop in Places(stream, low, high).chunks(CHUNK):
            rows = stream.order(np.full(stop - start, pass_number), np.arange(start, stop))
            before += np.searchsorted(np.sort(rows), stream.edges)
            self._progress(stop - start)
        return np.diff(before)


def _crops(layout: Layout) -> bool:
    return isinstance(layout, Windows) and not layout.steady
