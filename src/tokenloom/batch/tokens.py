"""Reads rows of tokens: finds where their spans lie in the shards, and fills arrays from there."""

import bisect
from dataclasses import dataclass, field, replace

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.batch import fill, objective, padding
from tokenloom.batch.buffers import Buffers
from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomError
from tokenloom.order.framing import FramedSpans
from tokenloom.order.layout import Spans
from tokenloom.order.stream import EMPTY, Rows
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.external_tokens import ExternalFile, read_unchanged
from tokenloom.store.mmap_pool import MmapPool
from tokenloom.store.npy import Damaged

FLAT = -1
MOST_POSITIONS = 1 << 28
"""In one rank's batch, whose arrays then take 6 to 9 GB."""
# Up to this many token files, checking all of them costs less than finding those that a batch reads.
_FEW_FILES = 2
_SHARDS = [fill.SHARD, fill.NEXT_SHARD]


@dataclass(frozen=True)
class Located:
    """Where some rows' tokens lie in the shards: row r is made of pieces edges[r]:edges[r + 1]."""

    pieces: Ints
    edges: Ints
    files: Ints | None = field(default=None, kw_only=True)
    """Where there are many token files: for each shard that the pieces name, the number of its file, or -1."""
    frames: dict[int, Ints] = field(default_factory=dict, kw_only=True)
    """A table of frames for each source that has an objective and some of the rows."""


class TokenReader:
    """Reads rows from memory-mapped shards, which it numbers consecutively through all sources."""

    def __init__(self, sources: list[RunSource]) -> None:
        self._sources = sources
        self._objectives = [source.objective for source in sources]
        self.align = sources[0].layout.setting.align
        self._buffers = Buffers()
        self._bases = bases = bounds([len(source.index.sizes) for source in sources]).tolist()
        self._shards = np.empty((bases[-1], 2), np.int64)
        for source, base, end in zip(sources, bases, bases[1:], strict=False):
            self._shards[base:end, fill.ITEMSIZE] = source.index.itemsizes
            self._shards[base:end, fill.RUNS] = source.index.sizes[:, 2] if source.index.masked else -1

        def open_array(number: int) -> Array:
            shard, is_mask = divmod(number, 2)
            owner = bisect.bisect_right(bases, shard) - 1
            index = sources[owner].index
            shard = shard - bases[owner]
            return index.mask_of(shard) if is_mask and isinstance(index, DocumentIndex) else index.tokens_of(shard)

        self._open_array = open_array
        self._pool = MmapPool(2 * bases[-1], open_array)
        numbers: dict[ExternalFile, int] = {}
        self._file_numbers = np.full(bases[-1], -1)
        for source, base in zip(sources, bases, strict=False):
            for shard, place in enumerate(source.index.outside or (), base):
                self._file_numbers[shard] = numbers.setdefault(place.file, len(numbers))
        self._files = list(numbers)

    def locate(self, rows: Rows) -> Located:
        """Turns rows into a table of pieces for the fill kernel, in row order. Reads no token."""
        _check_batch_size(int(rows.length.sum()))
        owners = [np.zeros(0, np.int64)]
        tables = [np.zeros((0, 7), np.int64)]
        numbers = np.arange(len(rows))
        framed = {}
        for source_id, at in groups(rows.source):
            if source_id != EMPTY:
                spans = self._sources[source_id].layout.spans(rows.passes[at], rows.row[at])
                row, table = self._pieces(source_id, spans)
                owners.append(numbers[at][row])
                tables.append(table)
                if isinstance(spans, FramedSpans):
                    framed[source_id] = spans
        if len(tables) == 2:
            row = owners[1]
            table = tables[1]
        else:
            row = np.concatenate(owners)
            table = np.concatenate(tables)
            order = np.argsort(row, kind="stable")
            table = table.take(order, axis=0)
            row = row[order] if framed else row
        frames: dict[int, Ints] = {}
        if framed:
            table, row, frames = objective.with_frames(table, row, framed, rows.source)
        edges = bounds(np.bincount(row, minlength=len(rows)))
        if self.align > 1:
            table, moved = padding.aligned(table, self.align)
            edges = moved[edges]
            for own in frames.values():
                own[:, objective.AT] = moved[own[:, objective.AT]]
        located = self._with_files(table, edges)
        return replace(located, frames=frames) if frames else located

    def _with_files(self, pieces: Ints, edges: Ints) -> Located:
        """Builds a Located that, where there are many external token files, records which each shard is in."""
        if len(self._files) <= _FEW_FILES:
            return self._located(pieces, edges)
        numbers = self._file_numbers[pieces[:, _SHARDS]]
        located = self._located(pieces, edges)  # which may give the shards other numbers
        shards = located.pieces[:, _SHARDS]
        files = np.full(shards.max(initial=0) + 1, -1)
        files[shards] = numbers
        return replace(located, files=files)

    def _located(self, pieces: Ints, edges: Ints) -> Located:
        return Located(pieces, edges)

    def read(self, source_id: int, starts: Ints, counts: Ints) -> Ints:
        """The tokens of these spans of a source, end to end. No count is 0."""
        _, table = self._pieces(source_id, Spans(np.arange(len(starts)), starts, counts))
        table[:, fill.FIRST] = -1
        return self.fill(self._with_files(table, np.array([0, len(table)])), 0, 1, FLAT, fill.NOTHING)[fill.INPUTS, 0]

    def _pieces(self, source_id: int, spans: Spans) -> tuple[Ints, Ints]:
        """Cuts spans into pieces that are contiguous in memory. Returns each piece's row, and the table.

        1. Take from every unfinished span as much as its current shard holds.
        2. Where a piece reaches the shard's end, point its last target at the next shard.
        3. Repeat with the spans that have tokens left, then sort the pieces back into span order.
        4. Unless spans are isolated, join those of each row.
        """
        index = self._sources[source_id].index
        layout = self._sources[source_id].layout
        span = np.arange(len(spans.row))
        start = spans.start
        left = spans.count
        position = np.zeros_like(left)
        owners = []
        tables = []
        while len(span):
            shard, offset, room = self._place(source_id, start)
            count = np.minimum(left, room)
            table = fill.tabulate(shard, self._bases[source_id], offset, count, position)
            owners.append(span)
            tables.append(table)
            ends = np.flatnonzero(room <= left)
            if not len(ends):
                break
            shard, offset, room = self._place(source_id, (start[ends] + count[ends]) % index.tokens)
            if room.min() <= 0 or count.min() <= 0:
                raise Damaged(self._sources[source_id].name, "its index leads outside its tokens")
            table[ends, fill.NEXT_SHARD] = shard + self._bases[source_id]
            table[ends, fill.NEXT_OFFSET] = offset
            ends = ends[left[ends] > count[ends]]
            span = span[ends]
            count = count[ends]
            start = start[ends] + count
            left = left[ends] - count
            position = position[ends] + count
        span = owners[0]
        table = tables[0]
        if len(tables) > 1:
            span = np.concatenate(owners)
            order = np.argsort(span, kind="stable")
            span = span[order]
            table = np.concatenate(tables).take(order, axis=0)
        row = spans.row[span]
        if not layout.isolated:
            fill.join(table, row, spans.last_target is not None)
        if spans.last_target is not None:
            lasts = np.append(np.flatnonzero(row[1:] != row[:-1]), len(row) - 1)
            shard, offset, _ = self._place(source_id, spans.last_target[span[lasts]])
            table[lasts, fill.NEXT_SHARD] = shard + self._bases[source_id]
            table[lasts, fill.NEXT_OFFSET] = offset
        if layout.first_input is not None:
            table[np.flatnonzero(np.diff(row, prepend=-1)), fill.FIRST] = layout.first_input
        return row, table

    def _place(self, source_id: int, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """For each position: its shard, its offset there, and how many tokens are contiguous from it on."""
        return self._sources[source_id].index.place(positions)

    def fill(self, located: Located, start: int, stop: int, width: int, extra: int) -> Ints:
        """Fills a buffer of shape (arrays, rows, width) with rows start:stop. A `width` of FLAT joins them in one."""
        pieces = located.pieces
        edges = located.edges
        rows = stop - start
        if width == FLAT:  # a rank without rows still needs something to run its model on
            rows = 1
            width = int(pieces[edges[start] : edges[stop], fill.COUNT].sum()) or self.align
        _check_batch_size(rows * width)
        result = self._buffers.take((3 if extra == fill.NOTHING else 4, rows, width))
        if self._files:
            files = self._files_under(located, start, stop)
            fault = read_unchanged(files, lambda: self._write(result, located, start, stop, extra))
        else:
            fault = self._write(result, located, start, stop, extra)
        if fault:
            raise Damaged("The cache", "an index gives a row more tokens than it holds")
        if located.frames:
            self._rewrite(result, located, start, stop, extra)
        return result

    def _rewrite(self, result: Ints, located: Located, start: int, stop: int, extra: int) -> None:
        """Has each source's objective rewrite its frames of a filled buffer."""
        _, rows, width = result.shape
        flat = result.reshape(len(result), -1)
        for source_id, planned in located.frames.items():
            own = self._objectives[source_id]
            assert own is not None
            frames = objective.place_frames(planned, located.pieces, located.edges, start, stop, rows, width)
            own.rewrite(flat[fill.INPUTS], flat[fill.TARGETS], frames)
            if extra == fill.LABELS and own.predicts_next:
                objective.shift_labels(flat[fill.EXTRA], flat[fill.TARGETS], frames, width)

    def _files_under(self, located: Located, start: int, stop: int) -> list[ExternalFile]:
        """The external token files that these rows read, or all of them if there are few."""
        if located.files is None:
            return self._files
        shards = located.pieces[located.edges[start] : located.edges[stop], _SHARDS]
        return [self._files[number] for number in np.unique(located.files[shards]).tolist() if number >= 0]

    def _write(self, result: Ints, located: Located, start: int, stop: int, extra: int) -> int:
        """Runs the fill kernel, mapping shards if it finds one missing. Returns its error code, or 0."""
        maps = self._pool.maps
        pieces = located.pieces
        edges = located.edges
        fault = fill.fill(result, pieces, edges, self._shards, maps.addresses, start, stop, extra)
        if fault != fill.NOT_OPEN:
            return fault
        used = pieces[edges[start] : edges[stop]]
        shards = used[:, fill.SHARD]
        masks = 2 * shards[self._shards[shards, fill.RUNS] >= 0] + 1
        maps = self._pool.holding(np.concatenate([2 * shards, 2 * used[:, fill.NEXT_SHARD], masks]))
        return fill.fill(result, pieces, edges, self._shards, maps.addresses, start, stop, extra)


def _check_batch_size(positions: int) -> None:
    if positions > MOST_POSITIONS:
        raise TokenloomError(
            f"batch_size: one rank's batch would hold {positions:,} tokens, and the limit is {MOST_POSITIONS:,}. "
            "batch_size counts rows, not tokens. Lower it or seq_len, or use more ranks."
        )
