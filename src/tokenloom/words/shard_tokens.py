"""Reads ranges of a shard's tokens, wherever they lie."""

import numpy as np

from tokenloom.arrays import Array
from tokenloom.store import npy
from tokenloom.store.blocks import GROUP
from tokenloom.store.files import StoreFiles


class ShardTokens:
    """The tokens of one shard, for one thread."""

    def __init__(self, files: StoreFiles, number: int) -> None:
        self._files = files
        self._number = number
        self._dtype = np.dtype(files.dtype_of(number))
        self._blocks = files.blocks(number) if files.is_remote(number) else None
        self._open: tuple[int, Array] | None = None
        """The block that was read last."""
        if self._blocks is None:
            self._mapped = files.array(number, "tokens", files.manifest.dtype, files.manifest.shards[number].tokens)

    def read(self, start: int, stop: int) -> Array:
        """A copy of some tokens, at least one, as uint32."""
        if self._blocks is None:
            return self._files.copy_tokens(self._number, self._mapped[start:stop], np.uint32)
        size = npy.BLOCK // self._dtype.itemsize
        last = (stop - 1) // size
        parts = []
        for block in range(start // size, last + 1):
            if self._open is None or self._open[0] != block:
                self._blocks.fetch(range(block, min(last + 1, (block // GROUP + 1) * GROUP)))
                self._open = block, self._blocks.open(block).view(self._dtype)
            parts.append(self._open[1][max(0, start - block * size) : stop - block * size])
        return np.concatenate(parts).astype(np.uint32, copy=False)
