"""Leases: how a running job tells the cache's cleaner what it has open.

A lease is a list of names beside a lock that the job holds, so it ends with the job, however the job ends. The job
writes its names and then looks for the cleaner's flag; the cleaner raises its flag and then reads the names. One of
them always sees the other.
"""

import contextlib
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenloom.store.cache import Cache


class Lease:
    """Protects what it names for as long as it is referred to. In a cache that cannot be written, it does nothing."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._name = cache, f"lease-{uuid.uuid4().hex}"
        self._held: contextlib.ExitStack | None = None

    def add(self, names: Iterable[str]) -> None:
        with contextlib.suppress(OSError):
            path = self._cache.root / "leases" / self._name
            if self._held is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._held = contextlib.ExitStack()
                self._held.enter_context(self._cache.lock(self._name))
                weakref.finalize(self, _end, self._cache, path, self._held, os.getpid())
            with path.open("a") as file:
                file.writelines(f"{name}\n" for name in names)
            if (self._cache.root / "cleaning").exists():
                with self._cache.lock("cleaning"):
                    pass


def _end(cache: Cache, path: Path, held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's lease
        with contextlib.suppress(OSError), held:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (cache.root / "locks" / path.name).unlink()


def leased(cache: Cache) -> set[str]:
    """The names that running jobs hold."""
    names: set[str] = set()
    for path in (cache.root / "leases").glob("lease-*"):
        with cache.lock(path.name, wait=False) as ended, contextlib.suppress(FileNotFoundError):
            if ended:
                path.unlink()
            else:
                names.update(path.read_text().split())
    return names


@contextlib.contextmanager
def cleaning(cache: Cache) -> Iterator[set[str]]:
    """Yields the names that running jobs hold, and keeps new leases waiting meanwhile."""
    with cache.lock("cleaning"):
        (cache.root / "cleaning").touch()
        try:
            yield leased(cache)
        finally:
            (cache.root / "cleaning").unlink(missing_ok=True)
