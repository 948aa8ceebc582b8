"""One version of an object behind a URL, whatever serves it."""

import contextlib
import gzip
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import xxhash

from tokenloom.errors import TokenloomError, changed_while_read
from tokenloom.storage.urls import Transient, retried, time_limit

PIECE_BYTES = 1 << 20


class NoRanges(TokenloomError):
    """The server answered a request for a part with the whole."""


class ConnectionLost(Transient):
    def __init__(self) -> None:
        super().__init__("the answer broke off")


def read_body(system: Any, read: Any) -> Iterator[bytes]:
    """The pieces that an asynchronous `read(size)` gives."""
    from fsspec.asyn import sync

    limit = time_limit(system, PIECE_BYTES)
    while True:
        try:
            piece = sync(system.loop, read, PIECE_BYTES, **limit)
        except Exception:  # each client has exceptions of its own
            raise ConnectionLost from None
        if not piece:
            return
        yield piece


class _Copy:
    """A temporary file that lasts as long as this object. A pickled one has no file."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.path = self.hash = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copy, ()

    def create(self) -> tuple[BinaryIO, str]:
        descriptor, path = tempfile.mkstemp(prefix="tokenloom-input-")
        self._remove = weakref.finalize(self, _remove, path, os.getpid())
        return open(descriptor, "wb"), path

    def remove(self) -> None:
        self.path = ""
        self._remove()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)


@dataclass(eq=False, kw_only=True)
class Remote(ABC):
    url: str = field(repr=False)
    """May hold secrets. Messages and stores get `name`."""
    name: str
    size: int | None
    content: str | None
    """Stands for the bytes, where the service says enough to tell without reading them."""
    divisible: bool = True
    """Whether it is read in parts. If not, it is read from a temporary copy."""
    refused_range: bool = False
    """Whether the server turned out not to serve the parts that it offers."""
    encoded: bool = False
    """Whether it has a Content-Encoding. It may then arrive decoded or not, so its size is unknown."""
    _copy: _Copy = field(default_factory=_Copy, repr=False)

    @abstractmethod
    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        """One try at these bytes; at the whole object where `stop` is None."""

    def changed(self) -> TokenloomError:
        return changed_while_read(self.name)

    def no_room(self, error: OSError) -> TokenloomError:
        return TokenloomError(
            f"{self.name}: its copy cannot be written in {tempfile.gettempdir()} ({error.strerror}). "
            "Set TMPDIR to a folder with room for it."
        )

    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes. After a dropped connection it asks only for the rest."""
        parts: list[bytes] = []
        most = stop - start

        def attempt() -> None:
            nonlocal start, most
            before = start
            try:
                for piece in self.pieces(start, min(stop, start + most)):
                    parts.append(piece[: stop - start])
                    start += len(parts[-1])
            except Exception as error:
                # A client drops what it has buffered when a connection breaks, so ask for less at a time.
                if isinstance(error, ConnectionLost):
                    most = max(most // 4, 16 << 10)
                if start == before or isinstance(error, TokenloomError):
                    raise
            if start == before:
                raise Transient("the answer was empty")

        try:
            while start < stop:  # a try that brought something starts the patience anew
                retried(self.name, attempt)
        except FileNotFoundError:
            raise self.changed() from None
        return b"".join(parts)

    def copy(self) -> str:
        """The path of a local copy, which is downloaded once and lasts until `release` or the end of this object."""
        with self._copy.lock:
            if not self._copy.path:
                file, path = self._copy.create()
                try:
                    with file:
                        self._copy.hash = retried(self.name, lambda: self._download(file))
                    if self.encoded:
                        self._decode(path)
                    if self.content is not None and ":" not in self.content and self.content != self._copy.hash:
                        raise self.changed()
                except BaseException as error:
                    self._copy.remove()
                    if isinstance(error, FileNotFoundError):
                        raise self.changed() from None
                    raise
                self._copy.path = path
            return self._copy.path

    def release(self) -> None:
        with self._copy.lock:
            if self._copy.path:
                self._copy.remove()

    def identify(self) -> str:
        """`content`, which is the hash that the same bytes have on a disk where the service gave nothing better."""
        if self.content is None:
            self.copy()
            self.content = self._copy.hash
        return self.content

    def _download(self, file: BinaryIO) -> str:
        hasher = xxhash.xxh3_128()
        file.seek(0)
        file.truncate()
        for piece in self._whole():
            hasher.update(piece)
            try:
                file.write(piece)
                file.flush()
            except OSError as error:
                raise self.no_room(error) from None
            if self.size is not None and file.tell() > self.size:
                raise TokenloomError(
                    f"{self.name}: the server sends more than the {self.size:,} bytes that it lists, as one does that "
                    "decodes a file on the way. Store it without a Content-Encoding, or download it."
                )
        if self.size is not None and file.tell() != self.size:
            raise Transient(f"{file.tell():,} of {self.size:,} bytes came")
        return hasher.hexdigest()

    def _decode(self, path: str) -> None:
        """Undoes a gzip encoding in the copy, unless the server or the client has done so."""
        try:
            with open(path, "r+b") as file:
                if file.read(2) != b"\x1f\x8b":
                    return
                file.seek(0)
                with tempfile.TemporaryFile() as packed:
                    shutil.copyfileobj(file, packed)
                    packed.seek(0)
                    file.seek(0)
                    file.truncate()
                    with gzip.open(packed) as unpacked:
                        shutil.copyfileobj(unpacked, file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise TokenloomError(f"{self.name}: its gzip encoding is damaged ({error}). Upload it again.") from None
        except OSError as error:
            raise self.no_room(error) from None

    def _whole(self) -> Generator[bytes]:
        if self.divisible and not self.refused_range and self.size is not None:
            with contextlib.suppress(NoRanges):
                for start in range(0, self.size, 16 * PIECE_BYTES):
                    yield self.fetch(start, min(start + 16 * PIECE_BYTES, self.size))
                return
            self.refused_range = True
            raise Transient("the server does not serve parts")
        yield from self.pieces(0, None)
