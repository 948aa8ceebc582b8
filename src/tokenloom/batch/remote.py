"""Reads rows where some sources are remote. Each plan gets a table of its own, of the blocks that it needs."""

import bisect
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.batch import fill
from tokenloom.batch.background import Queue
from tokenloom.batch.boundary_blocks import BoundaryBlocks
from tokenloom.batch.live_blocks import LiveBlocks
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.tokens import Located, TokenReader
from tokenloom.order.run import Steps
from tokenloom.order.stream import EMPTY, Rows
from tokenloom.store import npy
from tokenloom.store.blocks import GROUP, Blocks
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.mmap_pool import Maps

# A unit is a block of a remote shard, or a whole local one: shard << _BITS | block.
_BITS = 28
_THREADS = 8
# If the stores exceed the download cache by more than this factor, too few boundary blocks could be kept to matter.
_BOUNDARIES_KEPT_UP_TO = 32


@dataclass(frozen=True)
class LocatedUnits(Located):
    """Pieces whose shard columns index `units`. The memory maps last as long as this object."""

    units: Ints
    shards: Ints
    maps: Maps
    remote: Ints
    """The remote units, in the order in which they are first needed."""

    def remote_of(self, is_taken: Array) -> Ints:
        """Those of `remote` that some rows read. `is_taken` has a flag for each row."""
        pieces = self.pieces[is_taken.repeat(np.diff(self.edges))]
        return self.remote[np.isin(self.remote, self.units[pieces[:, [fill.SHARD, fill.NEXT_SHARD]]])]


class RemoteReader(TokenReader):
    """A TokenReader that downloads and maps remote shards a block at a time."""

    def __init__(self, sources: list[RunSource]) -> None:
        super().__init__(sources)
        self._per_block = np.full(self._bases[-1], 1 << 62)
        for source, base, end in zip(sources, self._bases, self._bases[1:], strict=False):
            if isinstance(index := source.index, DocumentIndex):
                # A source that joins stores may have local and remote shards, of several widths.
                remote = np.flatnonzero(list(map(index.files.is_remote, range(end - base))))
                self._per_block[base + remote] = npy.BLOCK // index.itemsizes[remote]
        self._mapped_blocks: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._blocks = functools.lru_cache(4096)(functools.partial(_blocks_of, sources, self._bases))
        self._queue = Queue(_THREADS)
        weakref.finalize(self, self._queue.clear)
        tokens = np.concatenate([source.index.sizes[:, 1] for source in sources])
        tokens[self._per_block > npy.BLOCK] = 0
        self._boundaries = BoundaryBlocks(-(-tokens // self._per_block), self._bases)
        self._new_blocks = 0

    def _place(self, source_id: int, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """As in the base class, but a piece also ends where its block does."""
        shard, offset, room = super()._place(source_id, positions)
        size = self._per_block[self._bases[source_id] + shard]
        return shard, offset, np.minimum(room, size - offset % size)

    def _located(self, pieces: Ints, edges: Ints) -> LocatedUnits:
        """Rewrites the pieces' shard numbers as indices into a table of the distinct units that they read."""
        columns = [fill.SHARD, fill.NEXT_SHARD]
        shards = pieces[:, columns]
        offsets = pieces[:, [fill.OFFSET, fill.NEXT_OFFSET]]
        unit_ids = shards << _BITS | offsets // self._per_block[shards]
        units, firsts, places = np.unique(unit_ids, return_index=True, return_inverse=True)
        pieces[:, columns] = places.reshape(-1, 2)
        remote = units[np.argsort(firsts)]
        remote = remote[self._per_block[remote >> _BITS] <= npy.BLOCK]
        maps = Maps(np.zeros(2 * len(units), np.int64))
        return LocatedUnits(pieces, edges, units, self._shards[units >> _BITS], maps, remote)

    def request(self, units: Ints, urgent: bool = False) -> None:
        """Downloads units in the background, neighbours together. An error surfaces when a batch needs the unit."""
        places = np.arange(len(units))
        jobs = [(places[at][0], units[at]) for _, at in groups(units // GROUP)]
        jobs.sort(key=lambda job: job[0])  # by first use
        self._queue.add([functools.partial(_fetch, self._blocks, np.sort(group)) for _, group in jobs], urgent)

    def keep_boundaries(self, units: Ints, rows: Rows, room: int) -> None:
        """Marks units as read, and at intervals touches the open boundary blocks so that they are not evicted.

        `room` is the download cache's size in blocks.
        """
        if not room // 2 < self._boundaries.total <= room * _BOUNDARIES_KEPT_UP_TO:
            return
        passes = {source_id: int(rows.passes[at].max()) for source_id, at in groups(rows.source) if source_id != EMPTY}
        self._new_blocks += self._boundaries.see(units >> _BITS, units & ((1 << _BITS) - 1), passes)
        if self._new_blocks >= room // 16:
            self._new_blocks = 0
            self._touch(*(part[: room // 4] for part in self._boundaries.open()))

    def keep_live(self, live: LiveBlocks, units: Ints, steps: Steps, room: int) -> None:
        """Marks units as read in these steps, and at intervals touches the blocks that are not used up.

        `room` is the download cache's size in blocks.
        """
        if self._boundaries.total <= room // 2:
            return
        self._new_blocks += live.see(units, np.searchsorted(self._bases, units >> _BITS, "right") - 1, steps)
        # Often enough that eight ranks add at most a quarter of the cache in between.
        if self._new_blocks >= room // 32:
            self._new_blocks = 0
            kept = live.blocks[len(units) :][: room // 2]  # `request` has touched the first
            self._touch(kept >> _BITS, kept & ((1 << _BITS) - 1))

    def _touch(self, shards: Ints, blocks: Ints) -> None:
        """Has these blocks marked as used just now, so that they are evicted last."""
        jobs = [functools.partial(_touch, self._blocks, shard, blocks[at]) for shard, at in groups(shards)]
        self._queue.add([*jobs], urgent=True)

    def _write(self, result: Ints, located: Located, start: int, stop: int, extra: int) -> int:
        assert isinstance(located, LocatedUnits)
        maps = located.maps
        pieces = located.pieces
        edges = located.edges
        arguments = result, pieces, edges, located.shards, maps.addresses, start, stop, extra
        fault = fill.fill(*arguments)
        if fault == fill.NOT_OPEN:
            used = np.unique(pieces[edges[start] : edges[stop], [fill.SHARD, fill.NEXT_SHARD]])
            # From the end, to meet the background threads, which start at the beginning.
            for at in used[maps.addresses[2 * used] == 0].tolist()[::-1]:
                shard, block = divmod(int(located.units[at]), 1 << _BITS)
                if located.shards[at, fill.RUNS] >= 0:
                    mask = maps.arrays.setdefault(2 * at + 1, self._open_array(2 * shard + 1))
                    maps.addresses[2 * at + 1] = mask.ctypes.data
                tokens = maps.arrays.setdefault(2 * at, self._unit(shard, block))
                # Where the shard would start, so that offsets stay those of the shard and its mask.
                maps.addresses[2 * at] = tokens.ctypes.data - block * npy.BLOCK
            fault = fill.fill(*arguments)
        return fault

    def _unit(self, shard: int, block: int) -> Array:
        """The tokens of a unit: a whole local shard, or a block, which is downloaded if need be."""
        if self._per_block[shard] > npy.BLOCK:
            return self._open_array(2 * shard)
        if (found := self._mapped_blocks.get(shard << _BITS | block)) is None:
            found = self._mapped_blocks[shard << _BITS | block] = self._blocks(shard).open(block)
        return found

    def close(self) -> None:
        self._queue.clear()


def _blocks_of(sources: list[RunSource], bases: list[int], shard: int) -> Blocks:
    owner = bisect.bisect_right(bases, shard) - 1
    files = sources[owner].files
    assert files is not None
    return files.blocks(shard - bases[owner])


def _fetch(blocks_of: Callable[[int], Blocks], units: Ints) -> None:
    blocks_of(int(units[0]) >> _BITS).fetch((units & ((1 << _BITS) - 1)).tolist())


def _touch(blocks_of: Callable[[int], Blocks], shard: int, blocks: Ints) -> None:
    blocks_of(shard).touch(blocks.tolist())
