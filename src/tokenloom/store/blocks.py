"""An array of a shard that cannot be mapped in place, fetched and checked a block at a time."""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.storage import urls
from tokenloom.storage.downloads import MOST_MISMATCHES, Mismatch
from tokenloom.storage.location import Location
from tokenloom.store import npy

GROUP = 32
"""Neighbouring blocks are fetched in one request, up to this many."""


class Blocks:
    """The blocks of one .npy file. Each is a file of its own among the machine's downloads."""

    def __init__(self, file: Location, info: npy.ArrayInfo) -> None:
        self._file = file
        self._info = info
        self._downloads = file.downloads
        self._size = math.prod(info.shape) * np.dtype(info.dtype).itemsize
        if len(info.blocks) != -(-self._size // npy.BLOCK):
            raise npy.Damaged(file, "its shard.json does not list a checksum for each block")

    def open(self, block: int) -> Array:
        """A memory map of a block's bytes, which are fetched if this machine lacks them."""
        try:
            return self._downloads.map(
                self._name(block),
                fetch=lambda: self.fetch([block]),
                is_sound=lambda data: self._is_sound(block, data),
                origin=self._file,
            )
        except Mismatch:
            raise npy.Damaged(self._downloads.folder / self._name(block), "it changes after it is written") from None

    def touch(self, blocks: Iterable[int]) -> None:
        """Marks those of the blocks that this machine has as used just now, so that they are evicted last."""
        for block in blocks:
            self._downloads.has(self._name(block))

    def fetch(self, blocks: Iterable[int]) -> None:
        """Downloads those of the blocks that this machine lacks. They must rise, and lie in one group."""
        if missing := [block for block in blocks if not self._downloads.has(self._name(block))]:
            with self._downloads.fetching(self._name(missing[0] // GROUP)):
                missing = [block for block in missing if not self._downloads.has(self._name(block))]
                for _, run in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
                    self._fetch_run([block for _, block in run])

    def _fetch_run(self, blocks: list[int]) -> None:
        """Downloads consecutive blocks in one request. What arrives wrong several times is wrong on the server."""
        start = blocks[0] * npy.BLOCK
        stop = min(self._size, (blocks[-1] + 1) * npy.BLOCK)
        tries = itertools.count(1)

        def attempt() -> list[memoryview]:
            data = memoryview(self._file.read(npy.HEADER + start, npy.HEADER + stop))
            parts = [data[at : at + npy.BLOCK] for at in range(0, stop - start, npy.BLOCK)]
            for block, part in zip(blocks, parts, strict=True):
                if not self._is_sound(block, part):
                    is_short = len(data) < stop - start
                    fault = "it is cut short" if is_short else f"block {block} does not match its checksum"
                    raise urls.Transient(fault) if next(tries) < MOST_MISMATCHES else npy.Damaged(self._file, fault)
            return parts

        try:
            parts = urls.retried(str(self._file), attempt)
        except FileNotFoundError:
            raise npy.Damaged(self._file, "it is missing") from None
        for block, part in zip(blocks, parts, strict=True):
            self._downloads.keep(self._name(block), [part])

    def _name(self, block: int) -> str:
        return f"{self._info.checksum}.{block}"

    def _is_sound(self, block: int, data: memoryview) -> bool:
        return xxhash.xxh3_64_hexdigest(data) == self._info.blocks[block]
