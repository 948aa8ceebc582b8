"""A location behind a URL. Inputs, stores and caches all reach their servers through this one class."""

import contextlib
import errno
import re
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError, changed_while_read
from tokenloom.storage import urls
from tokenloom.storage.clients import ConnectionLost, filesystem, time_limit
from tokenloom.storage.disk import scratch
from tokenloom.storage.downloads import Downloads
from tokenloom.storage.location import Location, NotLocal

T = TypeVar("T")
REQUEST_BYTES = 16 << 20
"""A long read is made of requests of this size."""
_SMALLEST_REQUEST = 16 << 10
# Object storage has no rename, so a folder counts as published once its description is there, which is sent last.
# These are the descriptions of the folders in each part of a store. That of a store itself is manifest.json.
_SENT_LAST = {"shards": "shard.json", "tokenizers": "info.json", "indexes": "index.json"}


class NoRanges(urls.Unreachable):
    """The server answered a request for a range with the whole file."""


@dataclass(frozen=True, kw_only=True)
class Stat:
    """What a service says about one version of a file."""

    stored_size: int | None
    size: int | None
    """The bytes that a read will give, where that is sure."""
    version: str | None = None
    """An ETag or a date that changes whenever the content does."""
    version_header: str = "ETag"
    content: str | None = None
    """Identifies the content, where the service says enough to do so without a download."""
    divisible: bool = True
    """Whether ranges can be read, and are known to be of this version."""
    encoded: bool = False
    """Whether it has a Content-Encoding. It may then arrive decoded or not."""


class Url(Location):
    """A file or a folder on a server. A subclass for each service supplies `_stat`, `stream` and `listed`."""

    mappable = False
    parallel_requests = 16

    def __init__(self, text: str, downloads: Downloads | None = None) -> None:
        self._text = text
        self._downloads = downloads

    # What each service supplies

    @abstractmethod
    def _stat(self) -> Stat:
        """One try at the file's description."""

    @abstractmethod
    def stream(self, start: int, stop: int | None, expected: Stat | None) -> Generator[bytes]:
        """One try at a range, or at the whole file where `stop` is None. Raises if it is not the `expected` version."""

    @abstractmethod
    def listed(self, prefix: str, deep: bool) -> Iterator[tuple["Url", Stat]]:
        """The service's files whose URLs start with `prefix`. Unless `deep`, only those with no slash after it."""

    # Names

    @property
    def text(self) -> str:
        return self._text

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def sort_key(self) -> str:
        """Orders input files, and is equal for two URLs only if they mean one file."""
        return str(self)

    @property
    def downloads(self) -> Downloads:
        assert self._downloads is not None
        return self._downloads

    def __truediv__(self, name: str) -> "Url":
        return type(self)(f"{self._text.rstrip('/')}/{name}", self._downloads)

    def __str__(self) -> str:
        return urls.shown(self._text)

    def as_path(self, refusal: str = "is not on this machine.") -> Path:
        raise NotLocal(f"{self}: {refusal}")

    # Listing

    def retried(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it succeeds, finds no file, or has used up the patience."""
        try:
            return urls.retried(self._text, attempt)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from None

    def stat(self) -> Stat:
        """The description of the file as it is now."""
        return self.retried(self._stat)

    def check_searchable(self) -> None:
        """Raises if the URL cannot be used to name input files."""
        if re.search(r"[*?[]", self._text.split("/")[2]):
            raise TokenloomError(f"{self}: a glob cannot stand for a bucket. Name it in full.")

    def find(self) -> tuple["Url", Stat] | None:
        """The file of exactly this name. None where it takes a listing to tell what the name means."""
        try:
            return self, self.stat()
        except FileNotFoundError:
            return None

    def size(self) -> int:
        size = self.stat().stored_size
        return len(self.read_bytes()) if size is None else size  # a web server need not say

    def is_file(self) -> bool:
        try:
            with contextlib.suppress(NoRanges):
                self.read(0, 1)
        except FileNotFoundError:
            return False
        return True

    def children(self) -> list[Location]:
        system, path = filesystem(self._text)
        try:
            paths = self.retried(lambda: system.ls(path, detail=False, **time_limit(system, 4 << 20)))
        except FileNotFoundError:
            return []
        return [self / name for name in sorted(path.rstrip("/").rpartition("/")[2] for path in paths)]

    def require_inside(self, *patterns: str) -> None:
        """A server has no links that lead to this machine's files."""

    # Reading

    def changed(self) -> TokenloomError:
        """The error for a file that is no longer the version that was listed."""
        return changed_while_read(str(self))

    def no_ranges(self) -> NoRanges:
        """The error for a server that ignores the Range header."""
        return NoRanges(
            f"{self}: the server sends the whole file when asked for a part. Serve the store from one that "
            "supports Range requests, or download it."
        )

    def read_bytes(self) -> bytes:
        return self.retried(lambda: b"".join(self.stream(0, None, None)))

    def read(self, start: int, stop: int, expected: Stat | None = None) -> bytes:
        """With `expected`, exactly this range of that version. After a dropped connection it asks only for the rest."""
        parts: list[bytes] = []
        request_bytes = stop - start

        def attempt() -> None:
            nonlocal start, stop, request_bytes
            first = start
            last = min(stop, start + request_bytes)
            try:
                for piece in self.stream(first, last, expected):
                    parts.append(piece[: stop - start])
                    start += len(parts[-1])
            except ConnectionLost:
                # A client drops what it has buffered when a connection breaks, so ask for less at a time.
                request_bytes = max(request_bytes // 4, _SMALLEST_REQUEST)
                if start == first:
                    raise
                return
            if expected is None and start < last:  # the file ends here
                stop = start
            elif start == first:
                raise urls.Transient("the answer was empty")

        while start < stop:  # a request that brought something starts the patience anew
            self.retried(attempt)
        return b"".join(parts)

    def read_in_pieces(self, start: int, stop: int, expected: Stat | None = None) -> Iterator[bytes]:
        """As `read`, a bounded amount at a time."""
        for first in range(start, stop, REQUEST_BYTES):
            yield self.read(first, min(first + REQUEST_BYTES, stop), expected)

    def pieces(self, start: int = 0) -> Iterator[bytes]:
        return self.read_in_pieces(start, self.size())

    def download(self, target: Path) -> None:
        pieces = self.pieces()  # raises for a missing file, before the target is made
        with target.open("wb") as file:
            file.writelines(pieces)

    def read_cached(self, name: str, is_sound: Callable[[bytes], bool]) -> bytes:
        with contextlib.suppress(FileNotFoundError):  # on the server, or just evicted here
            data = self.downloads.file(name, lambda: [self.read_bytes()]).read_bytes()
            if is_sound(data):
                return data
        self.downloads.discard(name)
        return self.read_bytes()

    def map(self, header: bytes, size: int, checksum: Callable[[], str]) -> Array:
        name = checksum()
        if not size:
            return np.frombuffer(b"", np.uint8)
        return self.downloads.map(
            name,
            fetch=lambda: self.downloads.file(name, lambda: self.read_in_pieces(len(header), len(header) + size)),
            is_sound=lambda data: len(data) == size and xxhash.xxh3_128_hexdigest(data) == name,
            origin=self,
        )

    # Writing

    def upload(self, file: Path) -> None:
        """Writes one file, which appears whole or not at all."""
        system, path = filesystem(self._text)
        limit = time_limit(system, file.stat().st_size)

        def attempt() -> None:
            if not limit:  # a file system with real folders
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(str(file), path, **limit)

        self.retried(attempt)

    def remove(self) -> None:
        """Deletes one file."""
        system, path = filesystem(self._text)
        self.retried(lambda: system.rm_file(path, **time_limit(system)))

    @property
    def _sent_last(self) -> str:
        area, name = self._text.rstrip("/").split("/")[-2:]
        is_part = area in _SENT_LAST and re.fullmatch(r"[0-9a-f]{16,64}(-[0-9a-f]+)?", name)
        return _SENT_LAST[area] if is_part else "manifest.json"

    def _upload_folder(self, folder: Path) -> None:
        """Two writers of one name send the same bytes under it, so neither needs to know of the other."""
        last = folder / self._sent_last
        others = [path for path in folder.rglob("*") if path.is_file() and path != last]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: (self / path.relative_to(folder).as_posix()).upload(path), others))
        (self / last.name).upload(last)

    def is_published(self) -> bool:
        return (self / self._sent_last).is_file()

    def publish(self, folder: Path) -> None:
        if not self.is_published():
            self._upload_folder(folder)

    def withdraw(self, trash: Path) -> None:
        """The folder's other files stay until they are sent again."""
        with contextlib.suppress(FileNotFoundError):
            (self / self._sent_last).remove()

    def draft(self) -> contextlib.AbstractContextManager[Location]:
        """Parts go straight to their places, so a second run goes on where the first stopped."""
        return contextlib.nullcontext(self)

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        with scratch(self.downloads.temporary, "removed") as room:
            yield room / "part"
            self._upload_folder(room / "part")

    def is_vacant(self, parts: str) -> bool:
        return all(re.fullmatch(parts, child.name) for child in self.children())

    def write_note(self, data: bytes) -> None:
        with contextlib.suppress(OSError, TokenloomError), tempfile.TemporaryDirectory() as folder:
            note = Path(folder, self.name)
            note.write_bytes(data)
            self.upload(note)
