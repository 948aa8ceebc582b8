"""The ledger of a run: its targets for each value of a kept column, counted from lengths and mask runs.

A target belongs to the document that it is a token of. One that an objective adds belongs to the document of its piece.
"""

import functools
from collections import defaultdict

import numpy as np

from tokenloom.arrays import Ints, groups, slices
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.inspect.blanked import BlankedRows
from tokenloom.inspect.plan_figures import Ledger, LedgerLine, Period
from tokenloom.inspect.plan_places import Places, rows_of_steps, skipped_ranges
from tokenloom.inspect.plan_tally import CHUNK, Progress
from tokenloom.inspect.plan_values import NumberedValues
from tokenloom.order.concat import Concat
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import Layout, count_targets
from tokenloom.order.lengths import Parts
from tokenloom.order.pack import Pack, PackInBlocks
from tokenloom.order.random import Random
from tokenloom.order.single import Single
from tokenloom.order.stream import Rows, Stream
from tokenloom.order.windows import Windows
from tokenloom.sources.open_run import OpenRun

# The positions of the rows whose segments are in memory at once.
_POSITIONS_AT_ONCE = 1 << 22


def make_ledger(
    open_run: OpenRun,
    column: str,
    values: dict[int, NumberedValues],
    total: Period,
    blanked: BlankedRows,
    progress: Progress,
) -> Ledger:
    """The ledger of the steps that `total` counts. `values` are those of the sources that keep the column."""
    run = open_run.order
    # 1. Count the rows of all steps, and take off those of the skipped steps and what is blanked.
    counter = _Counter(open_run, {number: own for number, own in values.items() if len(own.names) > 1}, progress)
    if counter.targets:
        counter.add_steps(0, total.end_step, 1)
        for first, end in skipped_ranges(sorted(open_run.skipped), 0, total.end_step):
            counter.add_steps(first, end, -1)
        for rows, step in blanked.at_risk(0, total.end_step):
            counter.add_rows(rows, -1, step)
    # 2. A source with one value, or without the column, has all its targets on one line.
    lines: defaultdict[str | None, dict[str, int]] = defaultdict(dict)
    without = {}
    for number, name in enumerate(run.names):
        served = total.sources[name].served.targets
        if number not in values:
            without[name] = served
            continue
        counts = counter.targets[number].tolist() if number in counter.targets else [served]
        for value, targets in zip(values[number].names, counts, strict=True):
            lines[value][name] = targets
    found = [LedgerLine(value=value, targets=sum(own.values()), sources=own) for value, own in lines.items()]
    found.sort(key=lambda line: (-line.targets, line.value is None, line.value or ""))
    return Ledger(column=column, values=found, without_column=without)


class _Counter:
    """Sums the targets of each value, for some of a run's sources. Rows count `times` times, which may be negative."""

    def __init__(self, open_run: OpenRun, values: dict[int, NumberedValues], progress: Progress) -> None:
        self._open_run = open_run
        self._values = values
        self._progress = progress
        self._of_documents = functools.cache(self._count_documents)
        self.targets = {number: np.zeros(len(own.names), np.int64) for number, own in values.items()}

    def add_steps(self, first: int, end: int, times: int) -> None:
        for part in rows_of_steps(self._open_run.order, first, end):
            if isinstance(part, Rows):
                self.add_rows(part, times)
                self._progress(len(part))
            elif self._members(part.stream):
                self._add_places(part, times)

    def _members(self, stream: Stream) -> list[tuple[int, int]]:
        """The counted sources of a stream: each one's number in the stream, and in the run."""
        return [(member, source) for member, source in enumerate(stream.sources.tolist()) if source in self.targets]

    def _add_places(self, places: Places, times: int) -> None:
        stream = places.stream
        whole, ends = places.passes()
        self._add_passes(stream, whole, times)
        is_cheap = all(_trains_all(stream.layouts[member]) for member, _ in self._members(stream))
        for end in ends:
            if not is_cheap or 2 * (end.stop - end.start) <= stream.size:
                self._visit(end, times, shuffled=True)
                continue
            # Most of a pass is the whole pass, less the rest.
            number = end.start // stream.size
            self._add_passes(stream, range(number, number + 1), times)
            self._visit(Places(stream, number * stream.size, end.start), -times, shuffled=True)
            self._visit(Places(stream, end.stop, (number + 1) * stream.size), -times, shuffled=True)

    def _add_passes(self, stream: Stream, numbers: range, times: int) -> None:
        """Adds whole passes, which hold the same rows in any order."""
        for member, source in self._members(stream) if numbers else ():
            layout = stream.layouts[member]
            if _trains_all(layout):
                self.targets[source] += times * len(numbers) * self._of_documents(source)
                continue
            low, high = stream.edges[member : member + 2].tolist()
            are_alike = layout.steady and not isinstance(layout, Random)
            for number in numbers[:1] if are_alike else numbers:
                own = Places(stream, number * stream.size + low, number * stream.size + high)
                self._visit(own, times * len(numbers) if are_alike else times, shuffled=False)

    def _count_documents(self, number: int) -> Ints:
        """The targets of each value in a pass that trains all of every document."""
        source = self._open_run.sources[number]
        index = source.index
        targets = np.zeros_like(self.targets[number])
        for documents in slices(index.count, CHUNK):
            starts, lengths = index.spans(documents)
            own = count_targets(index, starts, lengths - 1) + int(_trains_first_tokens(source))
            np.add.at(targets, self._value_of(number, documents), 1 if isinstance(source.layout, Single) else own)
        return targets

    def _visit(self, places: Places, times: int, shuffled: bool) -> None:
        for start, stop in places.chunks(CHUNK):
            self.add_rows(places.stream.rows(start, stop, shuffled), times)
            self._progress(stop - start)

    def add_rows(self, rows: Rows, times: int, blanked_at: int | None = None) -> None:
        """Adds the targets of these rows. With `blanked_at`, only those that are blanked in that step."""
        at_once = max(1, _POSITIONS_AT_ONCE // self._open_run.order.seq_len)
        for number, at in groups(rows.source):
            own = rows[at]
            for first in range(0, len(own) if number in self.targets else 0, at_once):
                self._add_of_source(number, own[first : first + at_once], times, blanked_at)

    def _add_of_source(self, number: int, rows: Rows, times: int, blanked_at: int | None) -> None:
        sources = self._open_run.sources
        source = sources[number]
        # 1. Count the targets of each segment.
        if blanked_at is None:
            table = SegmentTable.of_rows(sources, rows)
            counts_own = counts_last = np.ones(len(table), bool)
        else:
            assert self._open_run.blanking is not None
            marks = self._open_run.blanking.marks(rows, blanked_at)
            table = marks.table
            counts_own = marks.is_blank
            counts_last = marks.is_blank | marks.loses_last
        if isinstance(source.layout, Single):
            targets = np.ones_like(table.count)
        elif source.objective is not None:  # its spans are isolated, so each is one segment
            spans = source.layout.spans(rows.passes, rows.row)
            assert isinstance(spans, FramedSpans)
            targets = spans.targets
        else:
            targets = count_targets(source.index, table.position, table.count)
        # 2. Where a segment ends its document, its last target is the first token of the next.
        if _trains_first_tokens(source):
            spills = table.start + table.count == source.index.spans(table.document)[1]
            targets = targets - spills
            if len(firsts := table.last_target[spills & counts_last]):
                np.add.at(self.targets[number], self._value_of(number, source.index.locate(firsts)), times)
        np.add.at(
            self.targets[number], self._value_of(number, table.document), times * np.where(counts_own, targets, 0)
        )

    def _value_of(self, number: int, documents: Ints) -> Ints:
        found: Ints = self._values[number].numbers[self._open_run.sources[number].index.numbers_in_store(documents)]
        return found


def _trains_all(layout: Layout) -> bool:
    """Whether each pass trains every document's targets once, so that the lengths of documents give the counts."""
    is_plain = isinstance(layout, Concat | Parts | Pack | PackInBlocks | Windows | Single)
    return is_plain and layout.steady and not layout.losses.get("tokens_lost")


def _trains_first_tokens(source: RunSource) -> bool:
    """Whether the first token of a document is a target. No loss mask trains it."""
    return not (source.layout.isolated or source.index.masked)
