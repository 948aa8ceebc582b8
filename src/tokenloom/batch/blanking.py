"""Blanks the documents that a phase excludes, in arrays and in counts. Everything else in a batch stays as it is.

Where documents are not isolated, a document's last position predicts the next one's first token. That target goes if
either of the two is blanked.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.batch.columns import positions_of
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.batch.shape import Presentation
from tokenloom.batch.unpacked import Unpacked
from tokenloom.batch.weights import LOSS_WEIGHTS, SourceWeights
from tokenloom.order.blanks import Blanks
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import count_targets
from tokenloom.order.run import Steps
from tokenloom.order.single import Single
from tokenloom.order.stream import Rows


@dataclass(frozen=True)
class Marks:
    """The segments of some rows, and what blanking takes from each."""

    table: SegmentTable
    is_blank: Array
    """Whether its document is blanked."""
    loses_last: Array
    """Whether it stays, but for a last target that is the first token of a blanked document."""
    following: Ints
    """The document whose first token is its last target, or -1."""

    def __getitem__(self, at: Array | slice) -> "Marks":
        return Marks(self.table[at], self.is_blank[at], self.loses_last[at], self.following[at])

    def positions(self, shape: tuple[int, int], is_flat: bool) -> tuple[Ints, Ints]:
        """The places in a flattened array of the inputs that go, and of the targets that go."""
        places = positions_of(self.table, shape, is_flat)
        inputs = places[np.repeat(self.is_blank, self.table.size) & ~self.table.is_padding()]
        lasts = bounds(self.table.size)[:-1] + self.table.count - 1
        return inputs, np.concatenate([inputs, places[lasts[self.loses_last]]])


@dataclass(frozen=True)
class Losses:
    """What blanking takes from each of some rows."""

    inputs: Ints
    targets: Ints
    weights: Array


class Blanking:
    """The blanks of a run's sources. It reads no token, so every rank can count what all ranks lose."""

    def __init__(self, sources: list[RunSource], blanks: Mapping[str, Blanks]) -> None:
        self._sources = sources
        self._blanks = {number: blanks[one.name] for number, one in enumerate(sources) if one.name in blanks}
        self._weights = {n: SourceWeights(sources[n]) for n in self._blanks if sources[n].has_weights}
        self._first_steps = {number: own.first_step for number, own in self._blanks.items()}
        self.first_step = min(self._first_steps.values())

    def marks(self, rows: Rows, steps: Ints | int, unpacked: Unpacked | None = None) -> Marks:
        """`steps` has the step of each row. With `unpacked`, only the segments of those rows are given."""
        table = SegmentTable.of_rows(self._sources, rows)
        steps = np.broadcast_to(steps, len(rows))[table.row]
        is_blank = np.zeros(len(table), bool)
        precedes_blank = np.zeros(len(table), bool)
        following = np.full(len(table), -1)
        for number, at in groups(table.source):
            if number in self._blanks:
                source = self._sources[number]
                since = self._blanks[number].since
                is_blank[at] = since(source.index.numbers_in_store(table.document[at])) <= steps[at]
                following[at] = after = _following(source, table[at])
                if len(ends := np.arange(len(table))[at][after >= 0]):
                    precedes_blank[ends] = since(source.index.numbers_in_store(following[ends])) <= steps[ends]
        marks = Marks(table, is_blank, precedes_blank & ~is_blank, following)
        if unpacked is None:
            return marks
        own = unpacked.find(table.row, table.size)
        return replace(marks, table=replace(table, row=own))[own >= 0]

    def losses(self, steps: Steps, with_weights: bool = True) -> Losses:
        """For each row of these steps. A row that is no sequence of tokens has one input and one target."""
        size = len(steps.rows)
        lost = Losses(np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size))
        numbers = steps.first + np.arange(size) // steps.batch_size
        for number, places in self._rows_at_risk(steps.rows, numbers):
            source = self._sources[number]
            rows = steps.rows[places]
            marks = self.marks(rows, numbers[places])
            if not len(hit := np.flatnonzero(marks.is_blank | marks.loses_last)):
                continue
            own = marks[hit]
            table = own.table
            # 1. Count the inputs and the targets of each segment that loses any.
            sizes = table.size - table.padding
            if isinstance(source.layout, Single):
                sizes = targets = np.ones_like(hit)
            elif source.objective is not None:  # its spans are isolated, so each is one segment
                spans = source.layout.spans(rows.passes, rows.row)
                assert isinstance(spans, FramedSpans)
                targets = spans.targets[hit]
            else:
                targets = np.where(own.is_blank, count_targets(source.index, table.position, table.count), 1)
            np.add.at(lost.inputs, places[table.row], np.where(own.is_blank, sizes, 0))
            np.add.at(lost.targets, places[table.row], targets)
            # 2. Weigh them. A last target weighs what its segment does, less the segment without it.
            weights = targets
            if with_weights and number in self._weights and not isinstance(source.layout, Single):
                weights = self._weights[number].sums(table, targets)
                if len(short := np.flatnonzero(own.loses_last & (table.count > 1))):
                    weights[short] -= self._weights[number].sums(replace(table, count=table.count - 1)[short])
            np.add.at(lost.weights, places[table.row], weights)
        return lost

    def _rows_at_risk(self, rows: Rows, steps: Ints) -> Iterator[tuple[int, Ints]]:
        """Each source with blanks, and the places of its rows from its first blank on, some at a time."""
        for number, at in groups(rows.source):
            if number in self._blanks:
                places = np.arange(len(rows))[at]
                places = places[steps[places] >= self._first_steps[number]]
                at_once = self._sources[number].layout.rows_at_once
                for first in range(0, len(places), at_once):
                    yield number, places[first : first + at_once]

    def lost_ranges(self, marks: Marks) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """Yields a source, and the row, start and stop of ranges of its positions whose tokens are targets no more."""
        marks = marks[marks.is_blank | marks.loses_last]
        for number, at in groups(marks.table.source):
            own = marks[at]
            table = own.table
            spills = own.following >= 0
            index = self._sources[number].index
            stops = np.minimum(table.position + table.count + 1, np.add(*index.spans(table.document)))
            inside = own.is_blank & (table.position + 1 < stops)
            if inside.any():
                yield number, table.row[inside], table.position[inside] + 1, stops[inside]
            if spills.any():
                firsts = index.spans(own.following[spills])[0]
                yield number, table.row[spills], firsts, firsts + 1

    def write(self, arrays: dict[str, Any], marks: Marks, sides: tuple[str, ...], presentation: Presentation) -> None:
        """Blanks a batch of sequences in place. Positions, attention masks and the bounds of sequences stay."""
        objectives = (source.objective for source in self._sources if source.objective is not None)
        is_aligned = presentation.labels == "aligned" or not all(one.predicts_next for one in objectives)
        for number, side in enumerate(sides):
            ids = arrays[f"{side}input_ids"]
            inputs, targets = marks[number :: len(sides)].positions(ids.shape, presentation.format == "flat")
            ids.put(inputs, 0 if presentation.format == "shifted" else presentation.pad_id)
            # A shifted label lies one further on, and a row's last target has none.
            labels = targets if is_aligned else targets[(targets + 1) % ids.shape[1] != 0] + 1
            for key, places, value in (
                ("targets", targets, IGNORE),
                ("shift_labels", targets, IGNORE),
                ("labels", labels, IGNORE),
                (LOSS_WEIGHTS, targets, 0),
            ):
                if side + key in arrays:
                    arrays[side + key].put(places, value)


def emptied(rows: Rows, places: Ints) -> Rows:
    """The rows, with an empty one at each of these places."""
    taken = np.arange(len(rows))
    taken[places] = len(rows)
    return Rows.join([rows, Rows.empty(1)])[taken]


def _following(source: RunSource, table: SegmentTable) -> Ints:
    """For each of a source's segments: the document whose first token is its last target, or -1."""
    index = source.index
    # No loss mask trains a document's first token.
    if source.layout.isolated or index.masked:
        return np.full(len(table), -1)
    is_last = table.start + table.count == index.spans(table.document)[1]
    return np.where(is_last, index.locate(table.last_target), -1)
