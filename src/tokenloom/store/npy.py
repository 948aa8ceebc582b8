"""Plain .npy files with a header of fixed size, written in pieces and read through memory maps."""

import io
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.storage.downloads import Mismatch
from tokenloom.storage.location import Location
from tokenloom.threads import aside

HEADER = 128
# Files are written in aligned pieces of this size. Linux can then cache and map them as huge pages, and reading rows at
# random is a sixth faster.
_HUGE_PAGE = 2 << 20
_BETWEEN_SYNCS = 4 * _HUGE_PAGE
# Remote tokens are fetched and checked in blocks of this many bytes, counted from the end of the header.
# Smaller ones waste less at the boundaries of `shuffle: blocks` and on many machines, but each costs a file and a map.
BLOCK = 256 << 10


class Unusable(TokenloomError):
    """A stored file cannot be used. `problem` is the message without its path and its remedy."""

    def __init__(self, path: Location | Path | str, problem: str = "", remedy: str = "") -> None:
        super().__init__(f"{path}: {problem}. {remedy}" if problem else path)  # unpickling passes the message alone
        self.problem = problem


class Damaged(Unusable):
    """A stored file is not what its manifest says."""

    def __init__(self, path: Location | Path | str, fault: str = "") -> None:
        super().__init__(path, fault, "Run `tokenloom verify RECIPE --repair`, or copy the store again.")


def unreadable(path: Location | Path, error: OSError) -> Unusable:
    """The error for a file that is there, but that the system will not read."""
    return Unusable(path, f"cannot be read ({error.strerror})", "Check the disk and its rights.")


class ArrayInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """An array as shard.json, index.json or the manifest describes it."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64|128))\Z")]
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)], ...], msgspec.Meta(min_length=1)]
    checksum: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    """XXH3-128 of the data after the header."""
    blocks: tuple[str, ...] = ()
    """For tokens and columns, XXH3-64 of each block."""


def header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    """The HEADER bytes with which the file of such an array starts."""
    written = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        written, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    )
    return written.getvalue()


class Writer:
    """Writes an array in pieces along its first axis. The first piece settles the type and the other axes."""

    def __init__(self, path: Path, in_blocks: bool = False) -> None:
        """With `in_blocks`, it also keeps a checksum of each block."""
        self.rows = 0
        self._file = path.open("wb")
        self._empty: Array | None = None
        """No rows of the array's type and shape."""
        self._hash = xxhash.xxh3_128()
        self._block_hashes: list[xxhash.xxh3_64] | None = [] if in_blocks else None
        self._left_in_block = 0
        self._buffer = np.empty(_HUGE_PAGE, np.uint8).data
        self._filled = 0
        self._sync: Future[None] | None = None
        self._write(bytes(HEADER))  # `finish` writes the header, once the shape is known

    def append(self, piece: Array) -> None:
        if self._empty is None:
            self._empty = piece[:0].copy()
        data = np.ascontiguousarray(piece, self._empty.dtype).reshape(-1).view(np.uint8).data
        self._hash.update(data)
        self._write(data)
        self.rows += len(piece)
        while self._block_hashes is not None and len(data):
            if not self._left_in_block:
                self._block_hashes.append(xxhash.xxh3_64())
                self._left_in_block = BLOCK
            size = min(len(data), self._left_in_block)
            self._block_hashes[-1].update(data[:size])
            self._left_in_block -= size
            data = data[size:]

    def _write(self, data: bytes | memoryview) -> None:
        """Passes the data to the file in whole huge pages."""
        while len(data):
            size = min(len(data), _HUGE_PAGE - self._filled)
            self._buffer[self._filled : self._filled + size] = data[:size]
            self._filled = (self._filled + size) % _HUGE_PAGE
            data = data[size:]
            if not self._filled:
                self._file.write(self._buffer)
                if self._file.tell() % _BETWEEN_SYNCS == 0:
                    self._begin_sync()

    def _begin_sync(self) -> None:
        """Keeps the disk busy on a thread, so that the fsync at the end has little left to wait for."""
        if self._sync is not None:
            if not self._sync.done():
                return
            self._sync.result()  # the system reports a failed write only once
        self._sync = aside("sync", os.fsync, self._file.fileno())

    def finish(self) -> ArrayInfo:
        """Completes the file, syncs it and closes it."""
        assert self._empty is not None
        shape = (self.rows, *self._empty.shape[1:])
        if len(header(self._empty.dtype, shape)) != HEADER:
            raise TokenloomError(f"An array of shape {shape} has too many axes to be stored. Flatten some of them.")
        with self._file as file:
            if self._sync is not None:
                self._sync.result()
            file.write(self._buffer[: self._filled])
            file.seek(0)
            file.write(header(self._empty.dtype, shape))
            file.flush()
            os.fsync(file.fileno())
        blocks = tuple(block.hexdigest() for block in self._block_hashes or ())
        return ArrayInfo(self._empty.dtype.name, shape, self._hash.hexdigest(), blocks)

    def abandon(self) -> None:
        """Closes the file, finished or not, without writing more."""
        wait([self._sync] if self._sync else [])
        # Closing the buffered file would try again to write what a full disk has just refused.
        self._file.raw.close()


def write(path: Path, array: Array, in_blocks: bool = False) -> ArrayInfo:
    writer = Writer(path, in_blocks)
    writer.append(array)
    return writer.finish()


def fault(file: Location, info: ArrayInfo) -> str | None:
    """Reads the whole file, and says what is wrong with it."""
    hasher = xxhash.xxh3_128()
    try:
        if file.read(0, HEADER) != header(info.dtype, info.shape):
            return "its header has changed"
        for piece in file.pieces(HEADER):
            hasher.update(piece)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return None if hasher.hexdigest() == info.checksum else "its content does not match its checksum"


def open_listed(file: Location, info: ArrayInfo) -> Array:
    """A read-only map of the array that `info` describes."""
    return open_array(file, info.dtype, info.shape, lambda: info.checksum)


def open_array(file: Location, dtype: DTypeLike, shape: tuple[int, ...], checksum: Callable[[], str]) -> Array:
    """A read-only map of an array of this type and shape. `checksum` is asked for only if it has to be downloaded."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        return file.map(header(dtype, shape), size, checksum).view(dtype).reshape(shape)
    except Mismatch as error:
        raise Damaged(file, str(error)) from None
    except FileNotFoundError:
        raise Damaged(file, "it is missing") from None
    except OSError as error:
        raise unreadable(file, error) from None
