"""Read-only memory maps that hold no file descriptor."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array


def map_file(path: Path) -> Array | None:
    """The bytes of a whole file, or None if it is not there."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            return _map(file.fileno(), 0, size) if size else np.zeros(0, np.uint8)
    except FileNotFoundError:
        return None


def map_range(descriptor: int, start: int, size: int) -> Array:
    """`size` bytes of an open file, from any offset. The map outlives the descriptor."""
    before = start % mmap.ALLOCATIONGRANULARITY
    return _map(descriptor, start - before, before + size)[before:]


if os.name == "posix":
    # Before Python 3.13 an mmap object keeps a descriptor open, and thousands of shards would run out of them.
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

    class _Mapping:
        """Mapped memory that numpy can view. It is unmapped when the last view is gone."""

        def __init__(self, address: int, size: int) -> None:
            self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
            # Not at exit: a thread may still be reading.
            weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def _map(descriptor: int, start: int, size: int) -> Array:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return np.asarray(_Mapping(address, size))

else:

    def _map(descriptor: int, start: int, size: int) -> Array:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=start), np.uint8)
