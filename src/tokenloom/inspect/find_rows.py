"""Traces tokens of a source to the steps and rows that have them, by running the order backwards.

tokens ─ layout ─► rows of a pass ─ shuffle ─► places of a stream ─ mix ─► rows of the run ─ bucket ─► step, row
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.order.assignment import Assignment
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import count_targets
from tokenloom.order.run import Run, Stretch
from tokenloom.order.single import Single


@dataclass(frozen=True, kw_only=True)
class Appearance:
    """One row that has some of the tokens, or would have but for a crop."""

    fate: Literal["served", "skipped", "cropped", "drop_last"]
    step: int | None
    """None, as the three below, for a row that `drop_last` leaves out."""
    global_row: int | None
    rank: int | None
    row: int | None
    """Among those of its rank."""
    source_pass: int
    inputs: int
    """How many of the tokens are inputs of this row."""
    targets: int | None
    """How many of them are its targets, and carry loss. A document's first token is not counted.

    None for part of a piece whose objective draws its targets."""


@dataclass(frozen=True)
class Wanted:
    """The tokens to trace: positions start:stop of a source, all in one document."""

    source_id: int
    start: int
    stop: int
    first_input: int
    """One before `start` where that is a target, since the row with this input trains it."""
    are_drawn: bool = False
    """Whether an objective draws which of them are targets."""


class Tracer:
    """Traces tokens within steps first:end. The work grows with the rows found, not with the steps."""

    def __init__(self, run: Run, first: int, end: int, world_size: int = 1, repeats: int = 1) -> None:
        self._run = run
        self._first = first
        self._end = end
        self._assignment = Assignment(world_size, repeats)
        self._skipped = run.recipe.skip_steps if run.training else frozenset()
        self._places = functools.cache(lambda mix, row: mix.places(row))

    def appearances(self, wanted: Wanted, most: int) -> tuple[list[Appearance], bool]:
        """The first `most` rows with these tokens, in run order, and whether there are more.

        The layout must have an inverse.
        """
        found: list[tuple[tuple[int, int], Appearance]] = []
        last_group = None
        for stretch, at, pass_number, row in self._rows_holding(wanted):
            # `bucket` reorders a group, so stop only between groups.
            group = stretch, (at - stretch.start) // (stretch.batch_size * self._run.bucket)
            if len(found) > most and group != last_group:
                break
            last_group = group
            step, place = self._step_and_row(stretch, at, wanted.source_id, pass_number, row)
            if step is not None and not self._first <= step < self._end:
                continue
            order = (stretch.end - 1, at + stretch.batch_size) if step is None else (step, place)
            found.append((order, self._describe(wanted, pass_number, row, step, place)))
        found.sort(key=lambda pair: pair[0])
        return [appearance for _, appearance in found[:most]], len(found) > most

    def first_row(self, source_id: int) -> tuple[int, int] | None:
        """The step and the global row of an early row of this source, if the first pass brings one."""
        rows = np.arange(min(self._run.layouts[source_id].rows, 1 << 16))
        stream_id = self._stream_of(source_id)
        places = self._stream_places(source_id, 0, rows)
        if len(self._run.streams[stream_id].layouts) == 1:
            places = np.array([0])
            rows = self._run.streams[stream_id].order(np.array([0]), np.array([0]))
        for at in np.argsort(places)[:64].tolist():
            if (served := self._mix_row(stream_id, int(places[at]))) is None:
                break
            step, place = self._step_and_row(*served, source_id, 0, int(rows[at]))
            if step is not None and step < self._end and step not in self._skipped:
                return step, place
        return None

    def _stream_of(self, source_id: int) -> int:
        return next(number for number, stream in enumerate(self._run.streams) if source_id in stream.sources)

    def _stream_places(self, source_id: int, pass_number: int, rows: Ints) -> Ints:
        """The places in its stream at which a pass serves these rows of a source: the inverse of the shuffle."""
        stream = self._run.streams[self._stream_of(source_id)]
        rows = rows + stream.edges[stream.sources.tolist().index(source_id)]
        return pass_number * stream.size + stream.order(np.full(len(rows), pass_number), rows, inverse=True)

    def _rows_holding(self, wanted: Wanted) -> Iterator[tuple[Stretch, int, int, int]]:
        """Yields (stretch, row of its mix, pass, row of the layout) for rows with the tokens, in mix order."""
        run = self._run
        stream = self._stream_of(wanted.source_id)
        step = run.group(self._first).start
        stretch = run.stretches[run.stretch_number(step)]
        begin = self._places(stretch.mix, stretch.start + (step - stretch.first) * stretch.batch_size)[stream]
        for pass_number in itertools.count(begin // run.streams[stream].size):
            rows = run.layouts[wanted.source_id].rows_holding(pass_number, wanted.first_input, wanted.stop)
            if rows is None or not len(rows):  # what one pass leaves out, all do
                return
            places = self._stream_places(wanted.source_id, pass_number, rows)
            order = np.argsort(places)
            for at in order[places[order] >= begin]:
                if (served := self._mix_row(stream, int(places[at]))) is None:
                    return
                yield *served, pass_number, int(rows[at])

    def _mix_row(self, stream: int, place: int) -> tuple[Stretch, int] | None:
        """The stretch and the row of its mix that serve a place of a stream, or None if after the last group."""
        run = self._run
        end = self._run.group(self._end - 1).stop
        if run.by_epochs:
            last = run.stretches[-1 if end == run.steps else run.stretch_number(end - 1)]
            stop = last.stop if end >= last.end else last.start + (end - last.first) * last.batch_size
            if place >= self._places(last.mix, stop)[stream] or (row := last.mix.row_of(stream, place)) is None:
                return None
            return run.stretches[bisect.bisect_right(run.stretches, row, key=lambda stretch: stretch.stop)], row
        for stretch in run.stretches[: run.stretch_number(end - 1) + 1]:
            # Looking far ahead in a mix sums the other streams that far, so look no further than needed.
            rows = (min(stretch.end, end) - stretch.first) * stretch.batch_size
            reach = min(rows, 1024)
            while self._places(stretch.mix, stretch.start + reach)[stream] <= place and reach < rows:
                reach = min(rows, 2 * reach)
            if self._places(stretch.mix, stretch.start + reach)[stream] > place:
                row = stretch.mix.row_of(stream, place)
                return None if row is None else (stretch, row)
        return None

    def _step_and_row(
        self, stretch: Stretch, at: int, source_id: int, pass_number: int, row: int
    ) -> tuple[int | None, int]:
        """The step and the global row of row `at` of a mix. The step is None if `drop_last` leaves it out."""
        steps, place = divmod(at - stretch.start, stretch.batch_size)
        step = stretch.first + steps
        if step >= stretch.end:
            return None, 0
        if self._run.recipe.bucket is None:
            return step, place
        group = self._run.whole_group(step)
        rows = group.rows
        at = int(np.flatnonzero((rows.source == source_id) & (rows.passes == pass_number) & (rows.row == row))[0])
        return group.first + at // group.batch_size, at % group.batch_size

    def _describe(self, wanted: Wanted, pass_number: int, row: int, step: int | None, place: int) -> Appearance:
        """Builds a row's Appearance, counting the wanted tokens among its inputs and targets."""
        layout = self._run.layouts[wanted.source_id]
        inputs = 1
        targets: int | None = 1
        cropped = False
        if not isinstance(layout, Single):
            spans = layout.spans(np.array([pass_number]), np.array([row]))
            ends = spans.start + spans.count
            low = np.maximum(spans.start, wanted.first_input)
            inputs = int(np.maximum(0, np.minimum(ends, wanted.stop) - np.maximum(spans.start, wanted.start)).sum())
            counts = np.minimum(ends, wanted.stop - 1) - low
            targets = int(count_targets(layout.documents, low[counts > 0], counts[counts > 0]).sum())
            cropped = not (np.minimum(ends, wanted.stop) > low).any()
            if wanted.are_drawn and isinstance(spans, FramedSpans):
                touched = np.minimum(ends, wanted.stop) > low
                is_whole = (wanted.start <= spans.start[touched]).all() and (ends[touched] <= wanted.stop).all()
                targets = int(spans.targets[touched].sum()) if is_whole else None
        if step is None:
            unplaced: dict[str, None] = dict.fromkeys(("step", "global_row", "rank", "row"))
            return Appearance(fate="drop_last", **unplaced, source_pass=pass_number, inputs=inputs, targets=targets)
        rank, own_row = self._assignment.seat(place)
        fate: Literal["served", "skipped", "cropped"] = "served"
        if cropped:
            fate = "cropped"
        elif step in self._skipped:
            fate = "skipped"
        return Appearance(
            fate=fate,
            step=step,
            global_row=place,
            rank=rank,
            row=own_row,
            source_pass=pass_number,
            inputs=inputs,
            targets=targets,
        )
