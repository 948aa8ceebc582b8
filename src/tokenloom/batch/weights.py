"""A batch's `loss_weights`, and their sum over each step."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.unpacked import Unpacked
from tokenloom.compiled import kernel
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import count_targets
from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.weights import StoredWeights, WeightedRuns

LOSS_WEIGHTS = "loss_weights"


class SourceWeights:
    """The weights of one source's targets: those that are stored, over their document's targets if `weigh` says so.

    In a store without a loss mask, all tokens of a document have its record's weight.
    """

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._index = index = source.index
        self._stored: StoredWeights | None = None
        if isinstance(index, DocumentIndex) and index.files.manifest.has_weights:
            self._stored = StoredWeights(index)

    def runs(self, table: SegmentTable) -> list[WeightedRuns]:
        """Runs of positions in these segments. The first list covers them all, and each later one overrides it."""
        segments = np.arange(len(table))
        starts = np.zeros_like(segments)
        if self._source.objective is not None:  # its own tokens are targets too
            return [WeightedRuns(segments, starts, table.size, self._at(table.position))]
        own, spills, scales = self._parts(table)
        found = [WeightedRuns(segments, starts, own, scales)]
        if (runs := self._runs_in_mask(table, own)) is not None:
            found.append(WeightedRuns(runs.span, runs.start, runs.count, runs.weight * scales[runs.span]))
        crossing = np.flatnonzero(own < table.count)
        return [*found, WeightedRuns(crossing, own[crossing], np.ones_like(crossing), spills[crossing])]

    def of_rows(self, sources: list[RunSource], rows: Rows) -> Array:
        """The sum of the weights of each row's targets. It takes no step for each token."""
        layout = self._source.layout
        if self._source.options.layout == "single":  # a row is one target
            return self._at(layout.spans(rows.passes, rows.row).start)
        if self._source.objective is not None:
            spans = cast(FramedSpans, layout.spans(rows.passes, rows.row))
            return np.bincount(spans.row, spans.targets * self._at(spans.start), len(rows))
        table = SegmentTable.of_rows(sources, rows)
        return np.bincount(table.row, self.sums(table), len(rows))

    def sums(self, table: SegmentTable, targets: Ints | None = None) -> Array:
        """The sum of the weights of each segment's targets. With an objective, `targets` has their numbers."""
        if self._source.objective is not None:
            assert targets is not None
            return targets * self._at(table.position)
        own, spills, scales = self._parts(table)
        sums = count_targets(self._index, table.position, own).astype(np.float64)
        if (runs := self._runs_in_mask(table, own)) is not None:
            sums -= np.bincount(runs.span, runs.count, len(table))
            sums += np.bincount(runs.span, runs.count * runs.weight, len(table))
        return sums * scales + spills

    def _at(self, positions: Ints) -> Array:
        return np.ones(len(positions)) if self._stored is None else self._stored.at(positions)

    def _runs_in_mask(self, table: SegmentTable, own: Ints) -> WeightedRuns | None:
        if self._stored is None or not self._index.masked:
            return None
        return self._stored.within((table.position + 1) % self._index.tokens, own)

    def _parts(self, table: SegmentTable) -> tuple[Ints, Array, Array]:
        """For each segment: its positions that predict its own document, the weight of a last one that predicts the
        next document's first token, and the factor of the former."""
        index = self._index
        source = self._source
        starts, lengths = index.spans(table.document)
        own = np.minimum(table.count, lengths - 1 - table.start)
        scales = np.ones(len(table))
        spills = np.zeros(len(table))  # no loss mask trains a document's first token
        if not index.masked:
            scales = self._at(starts)
            crosses = own < table.count
            spills[crosses] = self._at(table.last_target[crosses])
        if not source.weighs_documents:
            return own, spills, scales
        targets = count_targets(index, starts, lengths - 1)
        if source.options.layout in ("pack", "windows"):
            # A document that gives one segment is as long as that, whatever was cut off or cropped.
            is_alone = (lengths <= table.seq_len + 1) | (source.options.overflow != "split")
            targets = np.where(is_alone, count_targets(index, table.position, own), targets)
        elif not (source.layout.isolated or index.masked):
            targets = lengths
            spills /= index.spans(index.locate(table.last_target))[1]
        return own, spills, scales / np.maximum(targets, 1)


@dataclass(frozen=True)
class _PlannedRuns:
    """The weighted runs of all of a plan's rows on one rank. Positions count as if those rows lay end to end."""

    row_starts: Ints
    edges: Ints
    """Row r has runs edges[r]:edges[r + 1], of which a later one overrides an earlier."""
    starts: Ints
    counts: Ints
    weights: Array


class RunWeights:
    """The weights of all of a run's sources. Each target of a source without any weighs 1."""

    def __init__(self, sources: list[RunSource]) -> None:
        self._sources = sources
        self._weighted = {number: SourceWeights(one) for number, one in enumerate(sources) if one.has_weights}
        self._rows_at_once = min(source.layout.rows_at_once for source in sources)

    def of_batch(self, plan: StepPlan, start: int, stop: int, targets: Array, unpacked: Unpacked | None) -> Array:
        """For the rows `plan.own[start:stop]`: an array like `targets`, with 0 where there is none."""
        if (runs := plan.derived.get(LOSS_WEIGHTS)) is None:
            runs = plan.derived[LOSS_WEIGHTS] = self._planned(plan.own)
        # In the format `flat` there is one row, which starts where the first does.
        places = (
            runs.row_starts[start:] if unpacked is None else runs.row_starts[start + unpacked.rows] + unpacked.places
        )
        own = slice(runs.edges[start], runs.edges[stop])
        weights = np.empty(targets.shape, np.float32)
        _write(weights, targets, places, runs.row_starts[stop], runs.starts[own], runs.counts[own], runs.weights[own])
        return weights

    def of_whole_rows(self, plan: StepPlan, start: int, stop: int) -> Array:
        """For a shape whose rows are one target each: the weight of each of `plan.own[start:stop]`."""
        if (weights := plan.derived.get(LOSS_WEIGHTS)) is None:
            weights = plan.derived[LOSS_WEIGHTS] = self._of_rows(plan.own)
        return weights[start:stop].astype(np.float32)

    def of_steps(self, steps: Steps) -> Array:
        """The sum of each step's weights, on all ranks."""
        return self._of_rows(steps.rows).reshape(-1, steps.batch_size).sum(axis=1)

    def _of_rows(self, rows: Rows) -> Array:
        sums = rows.targets.astype(np.float64)
        for number, at in groups(rows.source):
            if number not in self._weighted:
                continue
            places = np.arange(len(sums))[at]
            for first in range(0, len(places), self._rows_at_once):
                some = places[first : first + self._rows_at_once]
                sums[some] = self._weighted[number].of_rows(self._sources, rows[some])
        return sums

    def _planned(self, rows: Rows) -> _PlannedRuns:
        table = SegmentTable.of_rows(self._sources, rows)
        ends = bounds(table.size)
        none = np.zeros(0, np.int64)
        parts = [(none, none, none, np.zeros(0))]
        for number, at in groups(table.source):
            if number in self._weighted:
                segments = np.arange(len(table))[at]
                for runs in self._weighted[number].runs(table[at]):
                    owners = segments[runs.span]
                    parts.append((table.row[owners], ends[owners] + runs.start, runs.count, runs.weight))
        owners, starts, counts, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        numbers = np.arange(len(rows) + 1)
        return _PlannedRuns(
            ends[np.searchsorted(table.row, numbers)],
            np.searchsorted(owners[order], numbers),
            starts[order],
            counts[order],
            weights[order].astype(np.float32),
        )


@kernel
def _write(result: Array, targets: Ints, places: Ints, end: int, starts: Ints, counts: Ints, weights: Array) -> None:
    """Writes all of `result`. Its row r has the positions from places[r] on, and the last row's stop at `end`."""
    # 1. Lay the weights of all positions end to end.
    first = places[0]
    laid = np.ones(end - first, np.float32)
    for run in range(len(starts)):
        part = laid[starts[run] - first : starts[run] - first + counts[run]]
        weight = weights[run]
        for i in range(len(part)):
            part[i] = weight
    # 2. Copy them to the targets. What a row reads beyond its own end is padding, which has none.
    for row in range(len(result)):
        written = result[row]
        own = targets[row]
        read = laid[places[row] - first : places[row] - first + len(written)]
        for i in range(len(read)):
            written[i] = read[i] * np.float32(own[i] != IGNORE)
        for i in range(len(read), len(written)):
            written[i] = 0
