"""Reads some rows of a column. Of a remote store it fetches only the blocks that hold them, as for tokens."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand, groups
from tokenloom.store import npy
from tokenloom.store.blocks import GROUP, Blocks
from tokenloom.store.columns import Column
from tokenloom.store.files import StoreFiles

_OPEN_SHARDS = 256
Take = Callable[[Ints], Array]


class ColumnReader:
    """Documents are named by their shard and their number there, as `DocumentIndex.home` gives them."""

    def __init__(self, files: StoreFiles, column: Column) -> None:
        self._rows_of = functools.lru_cache(_OPEN_SHARDS)(functools.partial(_open, files, column.array))
        self._edges_of = functools.lru_cache(_OPEN_SHARDS)(functools.partial(_edges, files, column))

    def rows(self, shards: Ints, rows: Ints) -> Array:
        """Rows of the array itself: of documents, or of tokens by their offsets in the shard. There is at least one."""
        parts = [(at, self._rows_of(shard)(rows[at])) for shard, at in groups(shards)]
        if len(parts) == 1:
            return parts[0][1]
        found = np.empty((len(rows), *parts[0][1].shape[1:]), np.result_type(*(values for _, values in parts)))
        for at, values in parts:
            found[at] = values
        return found

    def lists(self, shards: Ints, documents: Ints) -> list[Array]:
        """All the rows of each document."""
        found: list[Array] = [np.zeros(0)] * len(documents)
        for shard, at in groups(shards):
            edges = self._edges_of(shard)
            starts = edges[documents[at]]
            counts = edges[documents[at] + 1] - starts
            owner, nth = expand(counts)
            values = np.split(self._rows_of(shard)(starts[owner] + nth), bounds(counts)[1:-1])
            for place, own in zip(np.arange(len(documents))[at].tolist(), values, strict=True):
                found[place] = own
        return found


def _edges(files: StoreFiles, column: Column, number: int) -> Ints:
    shard = files.shard(number)
    edges = bounds(column.lengths(shard.checked, np.diff(shard.checked("offsets"))))
    if edges[-1] != shard.rows(column.array):
        raise npy.Damaged(shard.folder, f"its {column.array} do not have the rows that its documents count")
    return edges


def _open(files: StoreFiles, name: str, number: int) -> Take:
    shard = files.shard(number)
    info = shard.info.arrays.get(name)
    if info is not None and info.blocks and files.is_remote(number):
        return functools.partial(_from_blocks, Blocks(shard.folder / f"{name}.npy", info), info)
    return functools.partial(shard.array(name).take, axis=0)


def _from_blocks(blocks: Blocks, info: npy.ArrayInfo, rows: Ints) -> Array:
    """A row may lie in several blocks, so this gathers single numbers."""
    size = math.prod(info.shape[1:])
    places = (rows[:, None] * size + np.arange(size)).reshape(-1)
    block, inside = np.divmod(places, npy.BLOCK // np.dtype(info.dtype).itemsize)
    needed = np.unique(block)
    for _, at in groups(needed // GROUP):
        blocks.fetch(needed[at].tolist())
    found = np.empty(len(places), info.dtype)
    for number, at in groups(block):
        found[at] = blocks.open(number).view(info.dtype)[inside[at]]
    return found.reshape(len(rows), *info.shape[1:])
