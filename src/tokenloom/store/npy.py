"""Plain .npy files with a header of fixed size, written in pieces and mapped without holding a descriptor."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.storage.remote_folder import Place, Url
from tokenloom.threads import aside

HEADER = 128
# Files are written in aligned pieces of this size. Linux can then cache and map them as huge pages, and reading rows at
# random is a sixth faster.
_HUGE_PAGE = 2 << 20
_BETWEEN_SYNCS = 4 * _HUGE_PAGE
# Remote tokens are fetched and checked in blocks of this many bytes, counted from the end of the header.
# Smaller ones waste less at the seams of `shuffle: blocks` and on many machines, but each costs a file and a map.
BLOCK = 256 << 10


class Damaged(TokenloomError):
    """A stored file is not what its manifest says."""

    def __init__(self, path: Place | str, fault: str = "") -> None:
        remedy = "Run `tokenloom verify RECIPE --repair`, or copy the store again."
        super().__init__(f"{path}: {fault}. {remedy}" if fault else path)


class ArrayInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64|128))\Z")]
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)], ...], msgspec.Meta(min_length=1)]
    checksum: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    """XXH3-128 of the data after the header."""
    blocks: tuple[str, ...] = ()
    """For tokens, XXH3-64 of each block."""


def header(dtype: DTypeLike, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{np.dtype(dtype).str}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00" + (HEADER - 10).to_bytes(2, "little") + text.encode().ljust(HEADER - 11) + b"\n"


class Writer:
    """Appends along the first axis. The first piece settles the type and the other axes."""

    def __init__(self, path: Path, in_blocks: bool = False) -> None:
        self._blocks: list[xxhash.xxh3_64] | None = [] if in_blocks else None
        self._room = 0
        self._file = path.open("wb")
        self._held, self._filled = np.empty(_HUGE_PAGE, np.uint8).data, 0
        self._sync: Future[None] | None = None
        self._write(bytes(HEADER))
        self._hash = xxhash.xxh3_128()
        self._like: Array | None = None
        self.rows = 0

    def append(self, piece: Array) -> None:
        if self._like is None:
            self._like = piece[:0].copy()
        data = np.ascontiguousarray(piece, self._like.dtype).reshape(-1).view(np.uint8).data
        self._hash.update(data)
        self._write(data)
        self.rows += len(piece)
        while self._blocks is not None and len(data):
            if not self._room:
                self._blocks.append(xxhash.xxh3_64())
                self._room = BLOCK
            taken, data = data[: self._room], data[self._room :]
            self._blocks[-1].update(taken)
            self._room -= len(taken)

    def _write(self, data: bytes | memoryview) -> None:
        while len(data):
            size = min(len(data), _HUGE_PAGE - self._filled)
            self._held[self._filled : self._filled + size] = data[:size]
            data, self._filled = data[size:], (self._filled + size) % _HUGE_PAGE
            if not self._filled:
                self._file.write(self._held)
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
        assert self._like is not None
        shape = (self.rows, *self._like.shape[1:])
        with self._file as file:
            if self._sync is not None:
                self._sync.result()
            file.write(self._held[: self._filled])
            file.seek(0)
            file.write(header(self._like.dtype, shape))
            file.flush()
            os.fsync(file.fileno())
        blocks = tuple(block.hexdigest() for block in self._blocks or ())
        return ArrayInfo(self._like.dtype.name, shape, self._hash.hexdigest(), blocks)

    def abandon(self) -> None:
        wait([self._sync] if self._sync else [])
        # Closing the buffered file would try again to write what a full disk has just refused.
        self._file.raw.close()


def write(path: Path, array: Array) -> ArrayInfo:
    writer = Writer(path)
    writer.append(array)
    return writer.finish()


def _pieces(path: Place) -> Iterator[bytes]:
    """The header, then the data."""
    if isinstance(path, Url):
        size = path.size()
        yield b"".join(path.pieces(0, min(size, HEADER)))
        yield from path.pieces(HEADER, size)
        return
    with path.open("rb") as file:
        yield file.read(HEADER)
        yield from iter(lambda: file.read(4 << 20), b"")


def fault(path: Place, info: ArrayInfo) -> str | None:
    """Reads the whole file, and says what is wrong with it."""
    pieces, found = _pieces(path), xxhash.xxh3_128()
    try:
        if next(pieces) != header(info.dtype, info.shape):
            return "its header has changed"
        for piece in pieces:
            found.update(piece)
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return None if found.hexdigest() == info.checksum else "its content does not match its checksum"


def open_listed(path: Place, info: ArrayInfo) -> Array:
    """A map of the array. A remote one is first fetched whole, and checked."""
    if isinstance(path, Path):
        return open_array(path, info.dtype, info.shape)
    size = math.prod(info.shape) * np.dtype(info.dtype).itemsize
    if not size:
        return np.frombuffer(b"", info.dtype).reshape(info.shape)
    wrong = 0
    for _ in range(8):
        try:
            data = map_bytes(path.downloads.file(info.checksum, lambda: path.pieces(HEADER, HEADER + size)))
        except FileNotFoundError:
            raise Damaged(path, "it is missing") from None
        if data is not None and len(data) == size and xxhash.xxh3_128_hexdigest(data.data) == info.checksum:
            return data.view(info.dtype).reshape(info.shape)
        path.downloads.discard(info.checksum)
        if (wrong := wrong + (data is not None)) == 3:
            raise Damaged(path, "its content does not match its checksum")
    raise crowded_out(path)


def crowded_out(url: Url) -> TokenloomError:
    return TokenloomError(
        f"{url}: is removed from {url.downloads.folder} as fast as it is fetched. Raise download_bytes."
    )


def map_bytes(path: Path) -> Array | None:
    """None if the file is not there."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            return _map(file.fileno(), size) if size else np.zeros(0, np.uint8)
    except FileNotFoundError:
        return None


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


def map_range(descriptor: int, start: int, size: int) -> Array:
    before = start % mmap.ALLOCATIONGRANULARITY
    return _map(descriptor, before + size, start - before)[before:]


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

    def _map(descriptor: int, size: int, start: int = 0) -> Array:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return np.asarray(_Mapping(address, size))

else:

    def _map(descriptor: int, size: int, start: int = 0) -> Array:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=start), np.uint8)
