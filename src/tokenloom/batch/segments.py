"""Which part of which document each stretch of a row is, and where it came from."""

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
    """In the order in which they lie in the rows."""
    found = []
    for source_id, at in groups(rows.source):
        if source_id == EMPTY:
            continue
        source = sources[source_id]
        spans = source.layout.spans(rows.passes[at], rows.row[at])
        first = source.index.locate(spans.start)
        span, nth = expand(source.index.locate(spans.start + spans.count - 1) - first + 1)
        documents = first[span] + nth
        starts, lengths = source.index.spans(documents)
        begin = np.maximum(starts, spans.start[span])
        counts = np.minimum(starts + lengths, (spans.start + spans.count)[span]) - begin
        numbers = np.column_stack([np.arange(len(rows))[at][spans.row[span]], documents, begin - starts, counts])
        origins = source.index.origins(documents)
        for (row, document, start, count), origin in zip(numbers.tolist(), origins, strict=True):
            found.append(Segment(row, source.name, document, start, count, *origin))
    found.sort(key=lambda segment: segment.row)
    if unpacked is None:
        return found
    homes = unpacked.find(*np.array([(one.row, one.count) for one in found], np.int64).reshape(-1, 2).T).tolist()
    return [replace(one, row=row) for one, row in zip(found, homes, strict=True) if row >= 0]
