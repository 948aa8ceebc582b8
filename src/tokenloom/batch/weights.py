"""A batch's `loss_weights`, and their sum over each step."""

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.batch.columns import positions_of
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.order.layout import count_targets
from tokenloom.order.run import Steps
from tokenloom.order.stream import EMPTY
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.weights import StoredWeights

LOSS_WEIGHTS = "loss_weights"


class SourceWeights:
    """The weights of one source's targets: those that are stored, over their document's targets if `weigh` says so."""

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._index = index = source.index
        has_stored = isinstance(index, DocumentIndex) and index.files.manifest.has_weights
        self._stored = StoredWeights(index) if has_stored and isinstance(index, DocumentIndex) else None

    def of_positions(self, table: SegmentTable) -> Array:
        """The weight at each position of these segments, end to end, were none outside the loss mask."""
        own, spills, scales = self._parts(table)
        edges = bounds(table.count)
        weights = np.repeat(scales, table.count)
        if self._stored is not None:
            runs = self._stored.within(self._first_targets(table), own)
            run, nth = expand(runs.count)
            weights[(edges[runs.span] + runs.start)[run] + nth] *= runs.weight[run]
        crosses = own < table.count
        weights[edges[1:][crosses] - 1] = spills[crosses]
        return weights

    def sums(self, table: SegmentTable) -> Array:
        """The sum of the weights of each segment's targets. It takes no step for each token."""
        own, spills, scales = self._parts(table)
        sums = count_targets(self._index, table.position, own).astype(np.float64)
        if self._stored is not None:
            runs = self._stored.within(self._first_targets(table), own)
            sums -= np.bincount(runs.span, runs.count, len(table))
            sums += np.bincount(runs.span, runs.count * runs.weight, len(table))
        return sums * scales + spills

    def _first_targets(self, table: SegmentTable) -> Ints:
        return (table.position + 1) % self._index.tokens

    def _parts(self, table: SegmentTable) -> tuple[Ints, Array, Array]:
        """For each segment: its positions that predict its own document, the weight of a last one that predicts the
        next document's first token, and the factor of the former."""
        index = self._index
        source = self._source
        starts, lengths = index.spans(table.document)
        own = np.minimum(table.count, lengths - 1 - table.start)
        # No loss mask trains a document's first token.
        spills = np.zeros(len(table)) if index.masked else (own < table.count).astype(np.float64)
        if not source.weighs_documents:
            return own, spills, np.ones(len(table))
        targets = count_targets(index, starts, lengths - 1)
        if source.options.layout in ("pack", "windows"):
            # A document that gives one segment is as long as that, whatever was cut off or cropped.
            is_alone = (lengths <= source.layout.setting.seq_len + 1) | (source.options.overflow != "split")
            targets = np.where(is_alone, count_targets(index, table.position, own), targets)
        elif not (source.layout.isolated or index.masked):
            targets = lengths
            spills /= index.spans((table.document + 1) % index.count)[1]
        return own, spills, 1 / np.maximum(targets, 1)


class RunWeights:
    """The weights of all of a run's sources. Each target of a source without any weighs 1."""

    def __init__(self, sources: list[RunSource]) -> None:
        self._sources = sources
        self._weighted = {number: SourceWeights(one) for number, one in enumerate(sources) if one.has_weights}
        self._rows_at_once = min(source.layout.rows_at_once for source in sources)

    def of_batch(self, table: SegmentTable, targets: Array, is_flat: bool) -> Array:
        """An array like `targets`, with 0 where there is none. `table` has the batch's segments."""
        weights = np.ones(targets.size, np.float32)
        positions = positions_of(table, (len(targets), targets.shape[1]), is_flat)
        owners = np.repeat(table.source, table.size)
        for number, source in self._weighted.items():
            if (is_own := table.source == number).any():
                weights[positions[owners == number]] = source.of_positions(table[is_own])
        return np.where(targets == IGNORE, np.float32(0), weights.reshape(targets.shape))

    def of_steps(self, steps: Steps) -> Array:
        """The sum of each step's weights, on all ranks."""
        sums = steps.rows.targets.astype(np.float64)
        for number, at in groups(steps.rows.source):
            if number == EMPTY or number not in self._weighted:
                continue
            places = np.arange(len(sums))[at]
            for first in range(0, len(places), self._rows_at_once):
                some = places[first : first + self._rows_at_once]
                table = SegmentTable.of_rows(self._sources, steps.rows[some])
                sums[some] = np.bincount(table.row, self._weighted[number].sums(table), len(some))
        return sums.reshape(-1, steps.batch_size).sum(axis=1)
