"""Counts what the phases' `exclude` takes from the steps of a plan. It reads no token."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Ints, slices
from tokenloom.inspect.plan_places import Places, rows_of_steps, skipped_ranges
from tokenloom.inspect.plan_tally import CHUNK, INPUTS, TARGETS, Progress
from tokenloom.order.layout import Layout
from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows, Stream
from tokenloom.sources.open_run import OpenRun

TRACE_COST = 200
"""Tracing one document through a pass takes about as long as visiting so many rows."""


class BlankedRows:
    """Finds the rows of steps 0:end from which blanking may take something.

    Where few documents are blanked, they are traced to their rows in each pass. Otherwise all rows of their stream are
    visited.
    """

    def __init__(self, open_run: OpenRun, end: int, progress: Progress) -> None:
        self._open_run = open_run
        self._progress = progress
        self._skips = sorted(open_run.skipped)
        run = open_run.order
        self._blanks = {run.names.index(name): own for name, own in open_run.blanks.items()}
        self._starts = sorted({step for own in self._blanks.values() for step in np.unique(own.steps).tolist()})
        self._most_rows = max(0, end - min(self._starts, default=end)) * max(run.batch_sizes)
        self._positions = functools.cache(self._list_positions)
        self._is_traced = functools.cache(self._is_worth_tracing)
        self._traced = functools.lru_cache(2 * len(run.streams))(self._trace)

    def tally(self, zero: Ints, first: int, end: int) -> Ints:
        """A tally of the inputs and targets that are blanked in steps first:end, without the skipped steps."""
        tally = zero.copy()
        for rows, step in self.at_risk(first, end):
            assert self._open_run.blanking is not None
            lost = self._open_run.blanking.losses(Steps(step, len(rows), rows, np.zeros(1, np.int64)), False)
            np.add.at(tally[:, INPUTS], rows.source, lost.inputs)
            np.add.at(tally[:, TARGETS], rows.source, lost.targets)
        return tally

    def at_risk(self, first: int, end: int) -> Iterator[tuple[Rows, int]]:
        """Yields served rows of steps first:end, each once, and a step in which the same documents are blanked."""
        cuts = [max(first, step) for step in self._starts if step < end]
        for low, high in itertools.pairwise(sorted({*cuts, end})):
            edges = [low, *itertools.chain(*skipped_ranges(self._skips, low, high)), high]
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                for part in rows_of_steps(self._open_run.order, start, stop) if start < stop else ():
                    for rows in [part] if isinstance(part, Rows) else self._among(part):
                        self._progress(len(rows))
                        yield rows, low

    def _among(self, places: Places) -> Iterator[Rows]:
        stream = places.stream
        if not self._blanked_members(stream):
            return
        if not self._is_traced(stream):
            yield from (stream.rows(*chunk) for chunk in places.chunks(CHUNK))
            return
        for number in range(places.start // stream.size, -(-places.stop // stream.size)):
            found, rows = self._traced(stream, number)
            inside = rows[np.flatnonzero((places.start <= found) & (found < places.stop))]
            yield from (inside[at] for at in slices(len(inside), CHUNK))

    def _blanked_members(self, stream: Stream) -> list[tuple[int, Layout]]:
        members = zip(stream.sources.tolist(), stream.layouts, strict=True)
        return [(source, layout) for source, layout in members if source in self._blanks]

    def _is_worth_tracing(self, stream: Stream) -> bool:
        members = self._blanked_members(stream)
        documents = sum(len(self._blanks[source].documents) for source, _ in members)
        if documents * TRACE_COST >= min(stream.size, self._most_rows):
            return False
        return all(layout.rows_holding(0, 0, 1) is not None for _, layout in members)

    def _list_positions(self, source: int) -> list[tuple[int, int]]:
        """The start and the stop of each copy of a source's blanked documents."""
        index = self._open_run.sources[source].index
        copies = [copy for document in self._blanks[source].documents.tolist() for copy in index.copies_of(document)]
        if not copies:
            return []
        starts, lengths = index.spans(np.array(copies))
        return list(zip(starts.tolist(), (starts + lengths).tolist(), strict=True))

    def _trace(self, stream: Stream, number: int) -> tuple[Ints, Rows]:
        """The places and the rows of a pass that have a token of a blanked document. The rows are not measured."""
        base = int(stream.rows(0, 1, shuffled=False).row[0])
        places = [np.zeros(0, np.int64)]
        parts = [Rows.empty(0)]
        for source, layout in self._blanked_members(stream):
            held = (layout.rows_holding(number, start, stop) for start, stop in self._positions(source))
            rows = np.unique(np.concatenate([places[0], *(own for own in held if own is not None)]))
            if not len(rows):
                continue
            if not layout.isolated:  # a document's first token may be the last target of the row before
                rows = np.union1d(rows, (rows - 1) % layout.rows)
            places.append(stream.places_of(source, number, rows))
            zeros = np.zeros_like(rows)
            parts.append(Rows(zeros + source, zeros + number, rows + base, zeros, zeros))
        return np.concatenate(places), Rows.join(parts)
