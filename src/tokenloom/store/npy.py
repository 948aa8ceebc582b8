"""Plain .npy files with a header of fixed size, written in pieces and mapped without holding a descriptor."""

import ctypes
import math
import mmap
import os
import weakref
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError

HEADER = 128


class Damaged(TokenloomError):
    """A stored file is not what its manifest says."""

    def __init__(self, path: Path | str, fault: str = "") -> None:
        remedy = "Run `tokenloom verify RECIPE --repair`, or copy the store again."
        super().__init__(f"{path}: {fault}. {remedy}" if fault else path)


class ArrayInfo(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    checksum: str
    """XXH3-128 of the data after the header."""


def header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{np.dtype(dtype).str}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00" + (HEADER - 10).to_bytes(2, "little") + text.encode().ljust(HEADER - 11) + b"\n"


class Writer:
    """Appends along the first axis. The first piece settles the type and the other axes."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._file.write(bytes(HEADER))
        self._hash = xxhash.xxh3_128()
        self._like: Array | None = None
        self.rows = 0

    def append(self, piece: Array) -> None:
        if self._like is None:
            self._like = piece[:0].copy()
        data = np.ascontiguousarray(piece, self._like.dtype).reshape(-1).view(np.uint8).data
        self._hash.update(data)
        self._file.write(data)
        self.rows += len(piece)

    def finish(self) -> ArrayInfo:
        assert self._like is not None
        shape = (self.rows, *self._like.shape[1:])
        with self._file as file:
            file.seek(0)
            file.write(header(self._like.dtype, shape))
            file.flush()
            os.fsync(file.fileno())
        return ArrayInfo(self._like.dtype.name, shape, self._hash.hexdigest())

    def abandon(self) -> None:
        # Closing the buffered file would try again to write what a full disk has just refused.
        self._file.raw.close()


def write(path: Path, array: Array) -> ArrayInfo:
    writer = Writer(path)
    writer.append(array)
    return writer.finish()


def fault(path: Path, info: ArrayInfo) -> str | None:
    """Reads the whole file, and says what is wrong with it."""
    try:
        with path.open("rb") as file:
            if file.read(HEADER) != header(info.dtype, info.shape):
                return "its header has changed"
            found = xxhash.xxh3_128()
            while piece := file.read(4 << 20):
                found.update(piece)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return None if found.hexdigest() == info.checksum else "its content does not match its checksum"


def open_array(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
    """A read-only map of the array, which must have this type and shape."""
    size = HEADER + math.prod(shape) * np.dtype(dtype).itemsize
    try:
        with path.open("rb", buffering=0) as file:
            found = os.fstat(file.fileno()).st_size
            if found != size:
                raise Damaged(path, f"it has {found:,} bytes and should have {size:,}")
            if file.read(HEADER) != header(dtype, shape):
                raise Damaged(path, "its header has changed")
            return _map(file.fileno(), size)[HEADER:].view(dtype).reshape(shape)
    except FileNotFoundError:
        raise Damaged(path, "it is missing") from None
    except OSError as error:
        raise TokenloomError(f"{path}: cannot be read ({error.strerror}). Check the disk and its rights.") from None


if os.name == "posix":
    # Before Python 3.13 an mmap object keeps a descriptor open, and thousands of shards would run out of them.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

    class _Mapping:
        def __init__(self, address: int, size: int) -> None:
            self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
            # Not at exit: a thread may still be reading.
            weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def _map(descriptor: int, size: int) -> Array:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return np.asarray(_Mapping(address, size))

else:

    def _map(descriptor: int, size: int) -> Array:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
