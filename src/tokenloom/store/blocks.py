"""The tokens of a remote shard, fetched and checked a block at a time."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.storage import urls
from tokenloom.storage.remote_folder import Url
from tokenloom.store import npy

# Neighbouring blocks are fetched in one request, up to this many.
GROUP = 32
# A block that arrives wrong this often is wrong on the server.
_TRIES = 3


class Blocks:
    def __init__(self, url: Url, info: npy.ArrayInfo) -> None:
        self._url, self._info, self._downloads = url, info, url.downloads
        self._size = math.prod(info.shape) * np.dtype(info.dtype).itemsize
        if len(info.blocks) != -(-self._size // npy.BLOCK):
            raise npy.Damaged(url, "its shard.json does not list a checksum for each block")

    def _name(self, block: int) -> str:
        return f"{self._info.checksum}.{block}"

    def _is_sound(self, block: int, data: memoryview) -> bool:
        return xxhash.xxh3_64_hexdigest(data) == self._info.blocks[block]

    def touch(self, blocks: Iterable[int]) -> None:
        """Marks those that this machine has as used just now."""
        for block in blocks:
            self._downloads.has(self._name(block))

    def fetch(self, blocks: Iterable[int]) -> None:
        """Gets those that this machine lacks. They rise, and lie in one group."""
        if missing := [block for block in blocks if not self._downloads.has(self._name(block))]:
            with self._downloads.fetching(self._name(missing[0] // GROUP)):
                missing = [block for block in missing if not self._downloads.has(self._name(block))]
                for _, run in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
                    self._fetch_run([block for _, block in run])

    def _fetch_run(self, blocks: list[int]) -> None:
        start, stop = blocks[0] * npy.BLOCK, min(self._size, (blocks[-1] + 1) * npy.BLOCK)
        tries = itertools.count(1)

        def parts(data: bytes) -> list[memoryview]:
            return [memoryview(data)[at : at + npy.BLOCK] for at in range(0, stop - start, npy.BLOCK)]

        def check(data: bytes) -> None:
            for block, part in zip(blocks, parts(data), strict=True):
                if not self._is_sound(block, part):
                    cut = len(data) < stop - start
                    fault = "it is cut short" if cut else f"block {block} does not match its checksum"
                    raise urls.Transient(fault) if next(tries) < _TRIES else npy.Damaged(self._url, fault)

        try:
            data = self._url.read(npy.HEADER + start, npy.HEADER + stop, check)
        except FileNotFoundError:
            raise npy.Damaged(self._url, "it is missing") from None
        for block, part in zip(blocks, parts(data), strict=True):
            self._downloads.keep(self._name(block), [part])

    def open(self, block: int) -> Array:
        """Its bytes. The copy on disk is checked again, since it was not synced."""
        for _ in range(8):
            self.fetch([block])
            data = npy.map_bytes(self._downloads.folder / self._name(block))
            if data is not None:
                if self._is_sound(block, data.data):
                    return data
                self._downloads.discard(self._name(block))
        raise npy.crowded_out(self._url)
