"""Traces a batch's rows back to documents, and those to their files and lines."""

from dataclasses import dataclass, fields, replace

import numpy as np

from tokenloom.arrays import Array, Ints, expand, groups
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.unpacked import Unpacked
from tokenloom.order.layout import Spans
from tokenloom.order.lengths import layout_of
from tokenloom.order.stream import EMPTY, Rows


@dataclass(frozen=True)
class Segment:
    """Inputs `store[document][start:start + count]` of a row, with targets one further on.

    An objective rewrites these tokens, and they then take `count + added` positions. `align` puts `padding`
    more after those.
    """

    row: int
    source: str
    document: int
    start: int
    count: int
    file: str | None
    line: int | None
    added: int = 0
    padding: int = 0


@dataclass(frozen=True)
class SegmentTable:
    """Segments as parallel arrays, in the order in which they lie in their rows."""

    row: Ints
    source: Ints
    document: Ints
    """As its source's index numbers it."""
    start: Ints
    """In its document."""
    position: Ints
    """Of its first input, in its source."""
    count: Ints
    size: Ints
    """The positions that it takes: `count`, those that an objective adds, and `padding`."""
    padding: Ints
    """The positions that `align` adds at its end."""
    last_target: Ints
    """The position of its last target in its source. It is in another document where a row runs on into that."""
    seq_len: Ints
    """The length at which its row was laid out."""

    @classmethod
    def of_rows(cls, sources: list[RunSource], rows: Rows) -> "SegmentTable":
        parts = []
        for source_id, at in groups(rows.source):
            if source_id == EMPTY:
                continue
            index = sources[source_id].index
            layout = sources[source_id].layout
            # 1. Find the documents that each span of tokens overlaps. An isolated span lies in one.
            spans = layout.spans(rows.passes[at], rows.row[at])
            row = np.arange(len(rows))[at][spans.row]
            documents = index.locate(spans.start)
            begin = spans.start
            end = spans.start + spans.count
            if not layout.isolated:
                span, nth = expand(index.locate(end - 1) - documents + 1)
                row, documents, begin, end = row[span], documents[span] + nth, begin[span], end[span]
            # 2. Clip each document to its span.
            starts, lengths = index.spans(documents)
            begin = np.maximum(starts, begin)
            counts = np.minimum(starts + lengths, end) - begin
            sizes = spans.size if layout.isolated else counts
            padding = layout.padding(row, sizes)
            last_targets = Spans(row, begin, counts, last_target=spans.last_target).last_targets(index.tokens)
            seq_len = layout_of(layout, rows.row[at])[0].setting.seq_len
            place = row, np.full(len(row), source_id), documents, begin - starts, begin
            parts.append(cls(*place, counts, sizes + padding, padding, last_targets, np.full(len(row), seq_len)))
        if len(parts) == 1:
            return parts[0]
        joined = cls(*(np.concatenate([np.zeros(0, np.int64), *(vars(p)[f.name] for p in parts)]) for f in fields(cls)))
        return joined[np.argsort(joined.row, kind="stable")]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, at: Array | slice) -> "SegmentTable":
        return SegmentTable(*(values[at] for values in vars(self).values()))

    def is_padding(self) -> Array:
        """For each position of the segments, end to end, whether `align` added it."""
        runs = np.column_stack([self.size - self.padding, self.padding]).reshape(-1)
        return np.tile([False, True], len(self)).repeat(runs)

    def in_unpacked(self, unpacked: Unpacked | None) -> "SegmentTable":
        """In the format `padded`: with the batch's own row numbers, and without those of other micro-batches."""
        if unpacked is None:
            return self
        rows = unpacked.find(self.row, self.size)
        return replace(self, row=rows)[rows >= 0]


def list_segments(sources: list[RunSource], table: SegmentTable) -> list[Segment]:
    found: dict[int, Segment] = {}
    for source_id, at in groups(table.source):
        source = sources[source_id]
        own = table[at]
        documents = source.index.numbers_in_store(own.document)
        columns = [np.arange(len(table))[at], own.row, documents, own.start, own.count]
        columns += [own.size - own.count - own.padding, own.padding]
        for (place, row, document, start, count, added, padding), origin in zip(
            np.column_stack(columns).tolist(), source.index.origins(own.document), strict=True
        ):
            found[place] = Segment(row, source.name, document, start, count, *origin, added, padding)
    return [found[place] for place in range(len(table))]
