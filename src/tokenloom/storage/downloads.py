"""What a machine has fetched from remote stores: checked files, named by their checksums, shared by all its ranks.

A file appears by rename and is never changed, so removing the least recently used is safe at any time: a process
that has one mapped keeps its content.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key
from tokenloom.storage import urls
from tokenloom.storage.locks import locked
from tokenloom.storage.memory_maps import map_file

DEFAULT_LIMIT = 20 << 30
_LOCKS = 4096
# A file is fetched this often if it is evicted before it can be mapped, and this often if it arrives wrong.
_MOST_FETCHES = 8
MOST_MISMATCHES = 3
# An unfinished file, whose name starts with a dot, belongs to no running process once it is this old.
ABANDONED_SECONDS = 3600


class Mismatch(Exception):
    """A file does not hold what its reader expects. The message says how it differs."""


class Downloads:
    """A folder of fetched files, kept under `limit` bytes by evicting the least recently used."""

    def __init__(self, root: Path, limit: int) -> None:
        self.folder = root / "downloads"
        self.temporary = root / "tmp"
        self.limit = limit
        self._locks = root / "locks"
        self._unswept = limit
        """The bytes that this process has added since it last looked for files to evict."""

    def has(self, name: str) -> bool:
        """Whether the file is here. Also marks it as used just now."""
        try:
            os.utime(self.folder / name)
        except FileNotFoundError:
            return False
        except OSError:  # another user's
            return os.path.exists(self.folder / name)
        return True

    @contextlib.contextmanager
    def fetching(self, label: str) -> Iterator[None]:
        """Waits for whoever else fetches under this label, but not for ever: the lock only spares a second request."""
        deadline = time.monotonic() + urls.patience() / 2
        with self._writing():
            while True:
                with locked(self._locks / f"download-{key(label) % _LOCKS}", wait=False) as held:
                    if held or time.monotonic() > deadline:
                        yield
                        return
                time.sleep(0.004)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.filename and urls.is_url(error.filename):
                raise
            raise TokenloomError(
                f"{self.folder}: cannot keep downloads there ({error.strerror or error}). Lower download_bytes, or "
                "set TOKENLOOM_CACHE to a local folder with more room."
            ) from error

    def keep(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Adds a file. Nothing is kept if `pieces` raises."""
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".{uuid.uuid4().hex}"
        try:
            with temporary.open("wb") as file:
                self._unswept += sum(map(file.write, pieces))
            temporary.replace(self.folder / name)
        finally:
            temporary.unlink(missing_ok=True)
        if self._unswept > self.limit // 64:
            self._unswept = 0
            self._sweep(name)

    def file(self, name: str, pieces: Callable[[], Iterable[bytes]]) -> Path:
        """The path of a file, which is fetched unless it is here. It may be evicted again before it is opened."""
        if not self.has(name):
            with self.fetching(name):
                if not self.has(name):
                    self.keep(name, pieces())
        return self.folder / name

    def map(
        self, name: str, fetch: Callable[[], object], is_sound: Callable[[memoryview], bool], origin: object
    ) -> Array:
        """A memory map of the file that `fetch` keeps under `name`. `origin` names it in messages.

        Downloads are not synced to the disk, so each is checked whenever it is mapped, and fetched again if need be.
        """
        mismatches = 0

        def attempt() -> Array | None:
            nonlocal mismatches
            fetch()
            data = map_file(self.folder / name)
            if data is None or is_sound(data.data):
                return data
            self.discard(name)
            mismatches += 1
            if mismatches == MOST_MISMATCHES:
                raise Mismatch("its content does not match its checksum")
            return None

        if (data := attempt()) is not None:  # the usual case, which runs for every block
            return data
        import tenacity

        retry = tenacity.retry_if_result(lambda data: data is None)
        with contextlib.suppress(tenacity.RetryError):
            data = tenacity.Retrying(retry=retry, stop=tenacity.stop_after_attempt(_MOST_FETCHES - 1))(attempt)
        if data is None:
            raise TokenloomError(
                f"{origin}: is removed from {self.folder} as fast as it is fetched. Raise download_bytes."
            )
        return data

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def _sweep(self, newest: str) -> None:
        """Evicts the least recently used files until the rest fit, but never `newest` or one that is being written."""
        found = []
        for entry in list(os.scandir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                found.append((status.st_mtime, status.st_size, entry.name))
        # Leaves room for what eight ranks add before they next look.
        over = sum(size for _, size, _ in found) - self.limit * 7 // 8
        for used, size, name in sorted(found):
            if over <= 0:
                break
            if name != newest and (name[0] != "." or used < time.time() - ABANDONED_SECONDS):
                self.discard(name)
                over -= size
