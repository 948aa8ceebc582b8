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
    """Those of one store. Documents are named by their shard and their number there.

    The shards of joined stores may lack a column. They give NaN among floats, 0 for each token, and otherwise None.
    """

    def __init__(self, files: StoreFiles) -> None:
        self.types = files.manifest.kept
        self._files = files
        self._readers: dict[Column, ColumnReader] = {}
        self._types_in = functools.lru_cache(1 << 16)(lambda shard: files.shard(shard).info.kept)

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
        if kept.per == "document" and kept.dtype != "json":
            return self.numbers(name, shards, rows)
        found: list[Any] = [None] * len(rows)
        for shard, at in groups(shards):
            values = self._listed(name, shard, rows[at])
            for place, value in zip(np.arange(len(rows))[at].tolist(), values, strict=True):
                found[place] = value
        return found

    def _listed(self, name: str, shard: int, rows: Ints) -> list[Any]:
        """The values of some documents of one shard, in a column of JSON or with a value for each token."""
        kept = self.types[name]
        if (stored := self._types_in(shard).get(name)) is None:
            if kept.per == "document":
                return [None] * len(rows)
            offsets = self._files.shard(shard).array("offsets")
            return [np.zeros((size, *kept.shape), kept.dtype) for size in offsets[rows + 1] - offsets[rows]]
        reader = self._reader(name, stored)
        shards = np.full(len(rows), shard)
        if kept.per == "token":
            return [own.astype(kept.dtype, copy=False) for own in reader.lists(shards, rows)]
        if stored.dtype == "json":
            return [msgspec.json.decode(own.data) for own in reader.lists(shards, rows)]
        return as_json(reader.rows(shards, rows))  # this shard happens to have only numbers

    def numbers(self, name: str, shards: Ints, rows: Ints) -> Array:
        """Of a column of numbers. For one with a value for each token, `rows` are offsets among the shard's tokens."""
        kept = self.types[name]
        if not len(rows):
            return np.zeros((0, *kept.shape), kept.dtype)
        lacking = [shard for shard in np.flatnonzero(np.bincount(shards)).tolist() if name not in self._types_in(shard)]
        if not lacking:
            return self._reader(name, kept).rows(shards, rows).astype(kept.dtype, copy=False)
        found = np.full((len(rows), *kept.shape), 0 if kept.per == "token" else np.nan, kept.dtype)
        having = ~np.isin(shards, lacking)
        found[having] = self.numbers(name, shards[having], rows[having])
        return found


def whole_column(shard: Shard, name: str) -> tuple[Array, list[Any] | None]:
    """A shard's value for each document. For JSON these are places in the list of its distinct values."""
    if (stored := shard.info.kept.get(name)) is None:
        return np.zeros(shard.rows("hashes"), np.int64), [None]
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
