"""Reads the columns that `keep` has stored."""

import functools
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.errors import TokenloomError, nearest
from tokenloom.store import npy
from tokenloom.store.column_reader import ColumnReader
from tokenloom.store.columns import Column
from tokenloom.store.files import StoreFiles
from tokenloom.store.kept_values import KeptType, as_json, stored_columns
from tokenloom.store.shard import Shard


class KeptColumns:
    """Those of one store. Documents are named by their shard and their number there."""

    def __init__(self, files: StoreFiles) -> None:
        self.types = files.manifest.kept
        self._files = files
        self._readers: dict[Column, ColumnReader] = {}
        self._types_in = functools.lru_cache(4096)(lambda shard: files.shard(shard).info.kept)

    def require(self, name: str, key: str = "column") -> KeptType:
        """Raises unless there is such a column. `key` starts the message."""
        if name not in self.types:
            hint = nearest(name, self.types) if self.types else ""
            raise TokenloomError(f'{key}: no column "{name}" is kept. Set keep: {{{name}: FIELD}}. {hint}'.rstrip())
        return self.types[name]

    def _reader(self, name: str, stored: KeptType) -> ColumnReader:
        column = stored_columns(name, stored)[0]
        if column not in self._readers:
            self._readers[column] = ColumnReader(self._files, column)
        return self._readers[column]

    def of_documents(self, name: str, shards: Ints, rows: Ints) -> Array | list[Any]:
        """An entry for each document: one array where all are numbers of one shape, and else a list."""
        kept = self.types[name]
        if kept.per == "token":
            return [own.astype(kept.dtype, copy=False) for own in self._reader(name, kept).lists(shards, rows)]
        if kept.dtype != "json":
            return self.numbers(name, shards, rows)
        found: list[Any] = [None] * len(rows)
        for shard, at in groups(shards):
            stored = self._types_in(shard)[name]
            reader = self._reader(name, stored)
            if stored.dtype == "json":
                values = [msgspec.json.decode(own.data) for own in reader.lists(shards[at], rows[at])]
            else:  # this shard happens to have only numbers
                values = as_json(reader.rows(shards[at], rows[at]))
            for place, value in zip(np.arange(len(rows))[at].tolist(), values, strict=True):
                found[place] = value
        return found

    def numbers(self, name: str, shards: Ints, rows: Ints) -> Array:
        """Of a column of numbers. For one with a value for each token, `rows` are offsets among the shard's tokens."""
        kept = self.types[name]
        if not len(rows):
            return np.zeros((0, *kept.shape), kept.dtype)
        return self._reader(name, kept).rows(shards, rows).astype(kept.dtype, copy=False)


def whole_column(shard: Shard, name: str) -> tuple[Array, list[Any] | None]:
    """A shard's value for each document. For JSON these are places in the list of its distinct values."""
    stored = shard.info.kept[name]
    data, *sizes = (shard.checked(column.array) for column in stored_columns(name, stored))
    if not sizes:
        return data, None
    import pyarrow as pa

    edges = bounds(sizes[0][:, 0])
    if edges[-1] != len(data) or sizes[0].min() < 0:
        raise npy.Damaged(shard.folder, f"the sizes of its column {name} do not add up")
    texts = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(data)])
    encoded = texts.dictionary_encode()
    return encoded.indices.to_numpy(), list(map(msgspec.json.decode, encoded.dictionary.to_pylist()))
