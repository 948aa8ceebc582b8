"""The kept columns of a batch: a value for each segment, or one for each target."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.errors import TokenloomError, nearest
from tokenloom.order.stream import Rows
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.kept_values import JSON, KeptType, common_type

Values = Array | list[Any]
Home = tuple[DocumentIndex, Ints | slice, Ints, Ints]
"""A source's index, its segments in a table, and the shard and the row of each one's document."""


class RunColumns:
    """Reads the columns of all of a run's sources under one type for each name.

    A source that lacks a column gives NaN among floats, 0 for each token, and otherwise None in a list.
    """

    def __init__(self, sources: list[RunSource]) -> None:
        self.sources = sources
        self._indexes = [source.index if isinstance(source.index, DocumentIndex) else None for source in sources]
        of_sources = [index.kept.types if index else {} for index in self._indexes]
        self.types: dict[str, KeptType] = {}
        for name in dict.fromkeys(name for types in of_sources for name in types):
            kept = common_type(name, (types[name] for types in of_sources if name in types))
            is_lacking = any(name not in types for types in of_sources)
            self.types[name] = JSON if is_lacking and kept.per == "document" and kept.dtype != "float64" else kept

    def _having(self, name: str, table: SegmentTable) -> Iterator[tuple[DocumentIndex, Ints | slice]]:
        for source_id, at in groups(table.source):
            if (index := self._indexes[source_id]) is not None and name in index.kept.types:
                yield index, at

    def homes(self, table: SegmentTable) -> list[Home]:
        indexes = ((self._indexes[source_id], at) for source_id, at in groups(table.source))
        return [(index, at, *index.home(table.document[at])) for index, at in indexes if index and index.kept.types]

    def of_segments(self, name: str, table: SegmentTable, homes: list[Home] | None = None) -> Values:
        """`homes` saves finding those of the table again for each column."""
        kept = self.types[name]
        parts = [
            (at, index.kept.of_documents(name, shards, rows))
            for index, at, shards, rows in homes or self.homes(table)
            if name in index.kept.types
        ]
        if kept.dtype == "json":
            listed: list[Any] = [None] * len(table)
            for at, values in parts:
                places = np.arange(len(table))[at].tolist()
                for place, value in zip(places, values if isinstance(values, list) else values.tolist(), strict=True):
                    listed[place] = value
            return listed
        found = np.full((len(table), *kept.shape), np.nan if kept.dtype == "float64" else 0, kept.dtype)
        for at, values in parts:
            found[at] = values
        return found

    def of_targets(self, name: str, table: SegmentTable) -> Array:
        """A value for each position of the segments, end to end: that of the token which is the position's target."""
        kept = self.types[name]
        found = np.zeros((int(table.size.sum()), *kept.shape), kept.dtype)
        starts = bounds(table.size)[:-1]
        for index, at in self._having(name, table):
            segment, nth = expand(table.count[at])
            targets = table.position[at][segment] + nth + 1
            targets[bounds(table.count[at])[1:] - 1] = table.last_target[at]
            shards, offsets, _ = index.place(targets)
            found[starts[at][segment] + nth] = index.kept.numbers(name, shards, offsets)
        return found


class PlanColumns:
    """The segments of many steps' rows, and their columns of plain numbers, each worked out once for all the steps."""

    def __init__(self, columns: RunColumns, rows: Rows) -> None:
        self.table = SegmentTable.of_rows(columns.sources, rows)
        self.edges: list[int] = np.searchsorted(self.table.row, np.arange(len(rows) + 1)).tolist()
        """Row r has segments edges[r]:edges[r + 1]."""
        read = functools.partial(columns.of_segments, table=self.table, homes=columns.homes(self.table))
        self.numbers = functools.cache(read)


class Columns(Mapping[str, Any]):
    """`batch.columns`. A column is read when it is asked for."""

    def __init__(self, types: Mapping[str, KeptType], read: Any) -> None:
        self._types = types
        self._read = read

    def __getitem__(self, name: str) -> Any:
        if name not in self._types:
            hint = nearest(str(name), self._types) if self._types else ""
            raise NoSuchColumn(f'No source keeps a column "{name}". Set keep: {{{name}: FIELD}}. {hint}'.rstrip())
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __repr__(self) -> str:
        return f"<Columns {', '.join(self._types)}>"


class NoSuchColumn(TokenloomError, KeyError):
    """Also a KeyError, as a mapping raises."""

    def __str__(self) -> str:
        return str(self.args[0])


def positions_of(table: SegmentTable, shape: tuple[int, int], is_flat: bool) -> Ints:
    """For each position of the segments, end to end, its place in a flattened array of this (rows, width)."""
    ends = bounds(table.size)
    if is_flat:
        return np.arange(ends[-1])
    starts = table.row * shape[1] + ends[:-1] - ends[np.searchsorted(table.row, table.row)]
    segment, nth = expand(table.size)
    return starts[segment] + nth


def laid_out(values: Array, positions: Ints, shape: tuple[int, int]) -> Array:
    """An array of this (rows, width) with the values at these positions, and 0 in the padding."""
    found = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
    found[positions] = values
    return found.reshape(*shape, *values.shape[1:])
