"""Traces a batch's rows back to documents, and those to their files and lines."""

from dataclasses import dataclass, replace

import numpy as np

from tokenloom.arrays import expand, groups
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.unpacked import Unpacked
from tokenloom.order.stream import EMPTY, Rows


@dataclass(frozen=True)
class Segment:
    """Inputs `store[document][start:start + count]` of a row, with targets one further on."""

    row: int
    source: str
    document: int
    start: int
    count: int
    file: str | None
    line: int | None


def list_segments(sources: list[RunSource], rows: Rows, unpacked: Unpacked | None = None) -> list[Segment]:
    """The segments of these rows, in the order in which they lie there."""
    segments = []
    for source_id, at in groups(rows.source):
        if source_id == EMPTY:
            continue
        source = sources[source_id]
        # 1. Find the documents that each span of tokens overlaps.
        spans = source.layout.spans(rows.passes[at], rows.row[at])
        first = source.index.locate(spans.start)
        span, nth = expand(source.index.locate(spans.start + spans.count - 1) - first + 1)
        documents = first[span] + nth
        # 2. Clip each document to its span.
        starts, lengths = source.index.spans(documents)
        begin = np.maximum(starts, spans.start[span])
        counts = np.minimum(starts + lengths, (spans.start + spans.count)[span]) - begin
        numbers = np.column_stack([np.arange(len(rows))[at][spans.row[span]], documents, begin - starts, counts])
        origins = source.index.origins(documents)
        for (row, document, start, count), origin in zip(numbers.tolist(), origins, strict=True):
            segments.append(Segment(row, source.name, document, start, count, *origin))
    segments.sort(key=lambda segment: segment.row)
    if unpacked is None:
        return segments
    # 3. In the format `padded`, renumber the rows and drop segments of other micro-batches.
    packed_rows = np.array([segment.row for segment in segments], np.int64)
    counts = np.array([segment.count for segment in segments], np.int64)
    new_rows = unpacked.find(packed_rows, counts).tolist()
    return [replace(segment, row=row) for segment, row in zip(segments, new_rows, strict=True) if row >= 0]
