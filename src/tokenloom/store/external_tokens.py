"""Tokens that lie in another tool's file. No manifest names such a file: the recipe does, when a store is opened.

A memory map shows whatever is written to its file, so the file's signature is checked before and after every read.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import Signature
from tokenloom.storage.memory_maps import map_range

T = TypeVar("T")


class ExternalFile:
    """A token file that had the hash `content` when it had this signature."""

    def __init__(self, path: str, name: str, signature: Signature, content: str) -> None:
        self._path = path
        self._name = name
        self._signature = signature
        self._content = content
        self._mapped_inode: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ExternalFile, (self._path, self._name, self._signature, self._content)

    def confirm(self) -> Signature:
        """Returns the current signature, or raises if the content has changed. A new signature costs one more hash."""
        try:
            found = Signature.of(os.stat(self._path))
            if found != self._signature:
                self._accept(found)
        except OSError as error:
            raise self._unreadable(error) from None
        return found

    def _accept(self, found: Signature) -> None:
        # A map stays with its inode, which can no longer be checked once another has its name.
        if found.size != self._signature.size or self._mapped_inode not in (None, found.inode):
            raise self._changed()
        with open(self._path, "rb") as file:
            if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() != self._content:
                raise self._changed()
        self._signature = found

    def map(self, start: int, size: int) -> Array:
        signature = self.confirm()
        try:
            with open(self._path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_ino != signature.inode or start + size > signature.size:
                    raise self._changed()
                self._mapped_inode = signature.inode
                return map_range(file.fileno(), start, size)
        except OSError as error:
            raise self._unreadable(error) from None

    def _changed(self) -> TokenloomError:
        return TokenloomError(
            f"{self._name}: has changed since it was opened, and its tokens are read in place. Make the loader again "
            "once nothing writes to it. To train on a copy, write one with `tokenloom prepare --out`."
        )

    def _unreadable(self, error: OSError) -> TokenloomError:
        return TokenloomError(
            f"{self._name}: cannot be read ({error.strerror}). Its tokens are read in place, so it has to stay."
        )


@dataclass(frozen=True)
class ExternalTokens:
    """Where the tokens of one shard are."""

    file: ExternalFile
    offset: int
    """In bytes."""

    def open(self, dtype: str, count: int) -> Array:
        """A map, to be read through `read_unchanged`."""
        if not count:
            return np.zeros(0, dtype)
        return self.file.map(self.offset, count * np.dtype(dtype).itemsize).view(dtype)


def read_unchanged(files: Sequence[ExternalFile], read: Callable[[], T]) -> T:
    """Calls `read`, which copies from these files' maps, until no file's signature changes during the call."""
    # The first check is also what keeps a file that was cut short from ending the process with SIGBUS.
    before = [file.confirm() for file in files]
    while True:
        result = read()
        after = [file.confirm() for file in files]
        if after == before:
            return result
        before = after
