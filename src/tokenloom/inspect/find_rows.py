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

from tokenloom.batch.run_source import RunSource
from tokenloom.order.assignment import Assignment
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import count_targets
from tokenloom.order.run import Run, Stretch
from tokenloom.order.single import Single
from tokenloom.order.stream import Rows

_ROWS_SEARCHED = 1 << 14
"""Of a stream, for the first row of one of its sources."""


@dataclass(frozen=True, kw_only=True)
class Appearance:
    """One row that has some of the tokens, or would have but for a crop."""

    fate: Literal["served", "skipped", "cropped", "drop_last", "blanked"]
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

    @classmethod
    def in_document(cls, source_id: int, source: RunSource, begin: int, start: int, stop: int) -> "Wanted":
        """Tokens start:stop of the document that lies at position `begin` of the source."""
        objective = source.objective
        is_target = start > 0 and np.diff(source.index.trained(begin + start + np.arange(2)))[0] > 0
        is_target = is_target and (objective is None or objective.predicts_next)
        are_drawn = objective is not None and not objective.keeps_targets
        return cls(source_id, begin + start, begin + stop, begin + start - int(is_target), are_drawn)


class Tracer:
    """Traces tokens within steps first:end. The work grows with the rows found, not with the steps."""

    def __init__(self, run: Run, first: int, end: int, world_size: int = 1, repeats: int = 1) -> None:
        self._run = run
        self._first = first
        self._end = end
        self._assignment = Assignment(run, world_size, repeats)
        self._skipped = run.skipped
        self._places = functools.cache(lambda mix, row: mix.places(row))

    def appearances(self, wanted: Wanted, most: int) -> tuple[list[Appearance], bool]:
        """The first `most` rows with these tokens, in run order, and whether there are more.

        The layout must have an inverse.
        """
        found: list[tuple[tuple[int, int], Appearance]] = []
        last_group = None
        for stretch, at, pass_number, row in self._rows_holding(wanted):
            # `bucket` reorders a group, so stop only between groups.
            group = id(stretch), (at - stretch.start) // (stretch.batch_size * self._run.bucket)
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
        """The step and the global row of an early row of this source, if its first steps bring one."""
        number = self._stream_of(source_id)
        for stretches, start, stop in self._mixes(number):
            mix = stretches[0].mix
            begin = self._places(mix, start)[number]
            places = np.flatnonzero(mix.origin.courses[number].rows(begin, begin + _ROWS_SEARCHED).source == source_id)
            for place in (begin + places[:64]).tolist():
                if (served := self._serving(stretches, start, stop, number, place)) is None:
                    break
                stretch, at, row = served
                step, inside = self._step_and_row(stretch, at, source_id, int(row.passes[0]), int(row.row[0]))
                if step is not None and step < self._end and step not in self._skipped:
                    return step, inside
        return None

    def _stream_of(self, source_id: int) -> int:
        return next(number for number, stream in enumerate(self._run.streams) if source_id in stream.sources)

    def _mixes(self, stream: int) -> Iterator[tuple[list[Stretch], int, int]]:
        """For each mix that serves a stream in the traced steps' groups: its stretches, and its rows there."""
        run = self._run
        first = run.group(self._first).start
        end = run.group(self._end - 1).stop
        # A run's last stretches may have no step, but rows that `drop_last` leaves out.
        last = None if run.by_epochs and end == run.steps else run.stretch_number(end - 1) + 1
        for _, own in itertools.groupby(run.stretches[run.stretch_number(first) : last], lambda stretch: stretch.mix):
            stretches = list(own)
            if run.streams[stream].name in stretches[0].shares:
                stop = stretches[-1].stop if end >= stretches[-1].end else stretches[-1].row_at(end)
                yield stretches, stretches[0].row_at(max(first, stretches[0].first)), stop

    def _rows_holding(self, wanted: Wanted) -> Iterator[tuple[Stretch, int, int, int]]:
        """Yields (stretch, row of its mix, pass, row of the layout) for rows with the tokens, in mix order."""
        number = self._stream_of(wanted.source_id)
        for stretches, start, stop in self._mixes(number):
            mix = stretches[0].mix
            begin = self._places(mix, start)[number]
            for place in mix.origin.courses[number].holding(wanted.source_id, wanted.first_input, wanted.stop, begin):
                if (served := self._serving(stretches, start, stop, number, place)) is None:
                    break
                stretch, at, row = served
                yield stretch, at, int(row.passes[0]), int(row.row[0])

    def _serving(
        self, stretches: list[Stretch], start: int, stop: int, stream: int, place: int
    ) -> tuple[Stretch, int, Rows] | None:
        """Where rows start:stop of a mix serve a place of a stream: the stretch, the row's number, and the row."""
        mix = stretches[0].mix
        # Looking far ahead in a mix sums the other streams that far, so look no further than needed.
        reach = min(stop - start, 1024)
        while self._places(mix, start + reach)[stream] <= place and reach < stop - start:
            reach = min(stop - start, 2 * reach)
        if self._places(mix, start + reach)[stream] <= place or (at := mix.row_of(stream, place)) is None:
            return None
        stretch = stretches[bisect.bisect_right(stretches, at, key=lambda stretch: stretch.stop)]
        return stretch, at, mix.origin.courses[stream].rows(place, place + 1)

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
        rank, own_row = self._assignment.seat(step, place)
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
