"""Downloads a remote input to a temporary file, where it cannot be read by ranges or will be read twice."""

import contextlib
import gzip
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.storage.remote import NoRanges, Stat, Url
from tokenloom.storage.urls import Transient


class TemporaryCopy:
    """A local copy that is made on demand, and lasts until `remove` or the end of this object.

    A pickled one has no file, but keeps the checksum, so that another machine cannot read another version.
    """

    def __init__(self, url: Url, stat: Stat, checksum: str = "", ranges_failed: bool = False) -> None:
        self.ranges_failed = ranges_failed
        """Whether the server turned out not to serve the ranges that it offers."""
        self._url = url
        self._stat = stat
        self._checksum = checksum
        self._lock = threading.Lock()
        self._path = ""
        self._delete: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return TemporaryCopy, (self._url, self._stat, self._checksum, self.ranges_failed)

    def checksum(self) -> str:
        """XXH3-128 of the bytes as the server sends them."""
        if not self._checksum:
            self.path()
        return self._checksum

    def path(self) -> str:
        """Downloads the file, unless it is here."""
        with self._lock:
            if not self._path:
                descriptor, path = tempfile.mkstemp(prefix="tokenloom-input-")
                self._delete = weakref.finalize(self, _delete, path, os.getpid())
                try:
                    self._fill(descriptor, path)
                except BaseException:
                    self._delete()
                    raise
                self._path = path
            return self._path

    def remove(self) -> None:
        with self._lock:
            self._path = ""
            self._delete()

    def _fill(self, descriptor: int, path: str) -> None:
        try:
            with open(descriptor, "wb") as file:
                checksum = self._url.retried(lambda: self._download(file))
        except FileNotFoundError:
            raise self._url.changed() from None
        if self._stat.encoded:
            self._decode(path)
        if self._stat.content is None and self._checksum not in ("", checksum):
            raise self._url.changed()
        self._checksum = checksum

    def _download(self, file: BinaryIO) -> str:
        """One try at the whole file. Returns its checksum."""
        size = self._stat.size
        hasher = xxhash.xxh3_128()
        file.seek(0)
        file.truncate()
        for piece in self._pieces():
            hasher.update(piece)
            try:
                file.write(piece)
                file.flush()
            except OSError as error:
                raise no_room(self._url, error) from None
            if size is not None and file.tell() > size:
                raise TokenloomError(
                    f"{self._url}: the server sends more than the {size:,} bytes that it lists, as one does that "
                    "decodes a file on the way. Store it without a Content-Encoding, or download it."
                )
        if size is not None and file.tell() != size:
            raise Transient(f"{file.tell():,} of {size:,} bytes came")
        return hasher.hexdigest()

    def _pieces(self) -> Iterator[bytes]:
        """By ranges where possible, since a download then survives a dropped connection."""
        stat = self._stat
        if self.ranges_failed or not stat.divisible or stat.size is None:
            yield from self._url.stream(0, None, stat)
            return
        try:
            yield from self._url.read_in_pieces(0, stat.size, stat)
        except NoRanges:
            self.ranges_failed = True
            raise Transient("the server does not serve parts") from None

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
            raise TokenloomError(f"{self._url}: its gzip encoding is damaged ({error}). Upload it again.") from None
        except OSError as error:
            raise no_room(self._url, error) from None


def no_room(url: Url, error: OSError) -> TokenloomError:
    """The error for a temporary copy that cannot be written."""
    return TokenloomError(
        f"{url}: its copy cannot be written in {tempfile.gettempdir()} ({error.strerror}). "
        "Set TMPDIR to a folder with room for it."
    )


def _delete(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's file
        with contextlib.suppress(OSError):
            os.unlink(path)
