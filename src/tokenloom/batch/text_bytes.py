"""The bytes of text under the targets of rows, for bits per byte.

Tokens need not add up to their text: a tokenizer may normalise it, add a space, or put one unknown token for many
characters. So the true size of each document, which the store has, is divided among its targets in proportion to the
bytes that their tokens spell. Where those do add up, each target gets exactly its own.
"""

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.tokens import TokenReader
from tokenloom.batch.unpacked import Unpacked
from tokenloom.order.stream import EMPTY, Rows
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.shard import TEXT_BYTES

# A longer document is read once, and its running total kept for every _STRIDE tokens.
_LONG = 1 << 15
_STRIDE = 1 << 10
_AT_ONCE = 1 << 20
_MOST_KEPT = 4096


class TextBytes:
    """Counts the bytes of text under targets. `token_bytes` has the decoded size of each token id."""

    def __init__(self, sources: list[RunSource], reader: TokenReader, token_bytes: Array) -> None:
        self._sources = sources
        self._reader = reader
        self._token_bytes = token_bytes
        self._long_totals: dict[tuple[int, int], Ints] = {}

    def of_rows(self, rows: Rows, unpacked: Unpacked | None = None) -> Ints:
        """The bytes under each row's targets, or under each unpacked row's if `unpacked` is given."""
        result = np.zeros(len(rows if unpacked is None else unpacked.rows), np.int64)
        for source_id, at in groups(rows.source):
            if source_id == EMPTY:
                continue
            source = self._sources[source_id]
            spans = source.layout.spans(rows.passes[at], rows.row[at])
            lasts = spans.last_targets(source.index.tokens)
            # Targets lie one further on than inputs, but a span's last may lie elsewhere.
            starts = spans.start + 1
            stops = spans.start + spans.count + 1
            wraps = np.flatnonzero(lasts != stops - 1)
            owners = np.arange(len(rows))[at][spans.row]
            if unpacked is not None:
                owners = unpacked.find(owners, spans.size + source.layout.padding(owners, spans.size))
            owners = np.append(owners, owners[wraps])
            starts = np.append(starts, lasts[wraps])
            stops[wraps] -= 1
            stops = np.append(stops, lasts[wraps] + 1)
            if (some := (starts < stops) & (owners >= 0)).any():
                np.add.at(result, owners[some], self.between(source_id, starts[some], stops[some]))
        return result

    def between(self, source_id: int, starts: Ints, stops: Ints) -> Ints:
        """The bytes of text under each range of token positions."""
        source = self._sources[source_id]
        index = source.index
        if source.files is None:
            token = self._reader.read(source_id, starts[:1], np.ones(1, int))[0]
            return (stops - starts) * int(self._token_bytes[token])
        # 1. Cut the ranges at the ends of documents.
        first = index.locate(starts)
        owner, nth = expand(index.locate(stops - 1) - first + 1)
        documents = first[owner] + nth
        begins, lengths = index.spans(documents)
        cuts = np.column_stack([np.maximum(starts[owner], begins), np.minimum(stops[owner], begins + lengths)])
        if source.layout.isolated and not index.masked:  # a first token is no target, and goes with the second
            cuts[:, 0] -= cuts[:, 0] == begins + 1
        # 2. Sum the tokens' bytes from the document's start: to each end of the piece, and to the document's end.
        cumulative = self._cumulative_bytes(source_id, begins, np.column_stack([cuts, begins + lengths]))
        # 3. Scale that to the true size. Rounding the running total loses no byte over a whole document.
        sizes = self._document_bytes(source, documents)
        whole = cumulative[:, 2]
        sizes = np.where(sizes < 0, whole, sizes)
        reached = np.where(whole[:, None] > 0, cumulative[:, :2], cuts == (begins + lengths)[:, None])
        scaled = (reached.astype(object) * sizes[:, None] // np.maximum(whole, 1)[:, None]).astype(np.int64)
        result = np.zeros(len(starts), np.int64)
        np.add.at(result, owner, scaled[:, 1] - scaled[:, 0])
        return result

    def _document_bytes(self, source: RunSource, documents: Ints) -> Ints:
        """The true size of the text under each document's targets, or -1 where the store does not know it."""
        index = source.index
        assert isinstance(index, DocumentIndex)
        if TEXT_BYTES in index.files.shard(int(index.home(documents[:1])[0][0])).info.arrays:
            return index.column(TEXT_BYTES, documents)
        if index.masked or not index.info.bytes:
            return np.full(len(documents), -1)
        return index.column("origins", documents)[:, 2]

    def _cumulative_bytes(self, source_id: int, begins: Ints, places: Ints) -> Ints:
        """Sums token bytes from each document's start to each of its `places`, the last of which is its end."""
        result = np.zeros_like(places)
        lengths = places[:, -1] - begins
        # Short documents are read whole, about _AT_ONCE tokens at a time.
        short = np.flatnonzero(lengths <= _LONG)
        for _, some in groups(bounds(lengths[short])[:-1] // _AT_ONCE):
            own = short[some]
            running = bounds(self._bytes_per_token(source_id, begins[own], lengths[own]))
            bases = bounds(lengths[own])[:-1, None]
            result[own] = running[bases + places[own] - begins[own, None]] - running[bases]
        # Long ones use their cached totals, and read only the rest of a stride.
        for at in np.flatnonzero(lengths > _LONG).tolist():
            totals = self._totals(source_id, int(begins[at]), int(lengths[at]))
            strides, rests = np.divmod(places[at] - begins[at], _STRIDE)
            starts = places[at] - rests
            inside = rests > 0
            result[at] = totals[strides]
            if inside.any():
                weights = self._bytes_per_token(source_id, starts[inside], rests[inside])
                result[at, inside] += np.add.reduceat(weights, bounds(rests[inside])[:-1])
        return result

    def _bytes_per_token(self, source_id: int, starts: Ints, counts: Ints) -> Ints:
        """The decoded size of each token in these spans, or 0 for one outside the loss mask."""
        index = self._sources[source_id].index
        weights = self._token_bytes[self._reader.read(source_id, starts, counts)].astype(np.int64)
        if index.masked:
            span, nth = expand(counts)
            positions = starts[span] + nth
            weights *= index.trained(positions + 1) - index.trained(positions)
        return weights

    def _totals(self, source_id: int, begin: int, length: int) -> Ints:
        """A long document's running total of token bytes at every _STRIDE tokens. Cached."""
        if (totals := self._long_totals.get((source_id, begin))) is None:
            sums = []
            for start in range(begin, begin + length, _AT_ONCE):
                count = min(_AT_ONCE, begin + length - start)
                weights = self._bytes_per_token(source_id, np.array([start]), np.array([count]))
                sums.append(np.add.reduceat(weights, np.arange(0, count, _STRIDE)))
            if len(self._long_totals) >= _MOST_KEPT:
                self._long_totals.clear()
            totals = self._long_totals[source_id, begin] = bounds(np.concatenate(sums))
        return totals
