"""Which part of which document each stretch of a row is, and where it came from."""

from dataclasses import dataclass, replace

import numpy as np

from tokenloom.arrays import expand, groups
from tokenloom.batch.unpacked import Unpacked
from tokenloom.order.stream import EMPTY, Rows
from tokenloom.sources.open_run import RunSource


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


def list_segments(members: list[RunSource], rows: Rows, unpacked: Unpacked | None = None) -> list[Segment]:
    """In the order in which they lie in the rows."""
    found = []
    for source, at in groups(rows.source):
        if source == EMPTY:
            continue
        member = members[source]
        spans = member.layout.spans(rows.passes[at], rows.row[at])
        first = member.lookup.locate(spans.start)
        span, nth = expand(member.lookup.locate(spans.start + spans.count - 1) - first + 1)
        documents = first[span] + nth
        starts, lengths = member.lookup.spans(documents)
        begin = np.maximum(starts, spans.start[span])
        counts = np.minimum(starts + lengths, (spans.start + spans.count)[span]) - begin
        numbers = np.column_stack([np.arange(len(rows))[at][spans.row[span]], documents, begin - starts, counts])
        origins = member.store._index.origins(documents) if member.store else [(None, None)] * len(documents)
        for (row, document, start, count), origin in zip(numbers.tolist(), origins, strict=True):
            found.append(Segment(row, member.name, document, start, count, *origin))
    found.sort(key=lambda segment: segment.row)
    if unpacked is None:
        return found
    homes = unpacked.find(*np.array([(one.row, one.count) for one in found], np.int64).reshape(-1, 2).T).tolist()
    return [replace(one, row=row) for one, row in zip(found, homes, strict=True) if row >= 0]
