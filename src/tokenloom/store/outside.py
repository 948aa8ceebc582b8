"""Tokens that lie in another tool's file. No manifest names such a file: the recipe does, when a store is opened."""

import os
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.store import npy


@dataclass(frozen=True)
class Outside:
    """Where the tokens of one shard are."""

    path: str
    name: str
    offset: int
    """In bytes."""
    state: tuple[int, int]
    """The file's size and mtime when its ids were known to be those that the shard describes."""

    def open(self, dtype: str, count: int) -> Array:
        if not count:
            return np.zeros(0, dtype)
        try:
            with open(self.path, "rb", buffering=0) as file:
                status, size = os.fstat(file.fileno()), count * np.dtype(dtype).itemsize
                if (status.st_size, status.st_mtime_ns) != self.state or self.offset + size > status.st_size:
                    raise TokenloomError(f"{self.name}: has changed since it was opened. Make the loader again.")
                return npy.map_range(file.fileno(), self.offset, size).view(dtype)
        except OSError as error:
            raise TokenloomError(
                f"{self.name}: cannot be read ({error.strerror}). Its tokens are read in place, so it has to stay."
            ) from None
