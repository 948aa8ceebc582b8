"""Leases: how a running job tells the cache's cleaner what it has open.

A lease is a list of names. The job holds a lock beside it, but a free lock proves nothing where locks reach only one
machine or do not exist. So a lease has ended only once its process is known to be gone, or has long been silent.

The job writes its names and then looks for a cleaner's flag; the cleaner raises its flag and then reads the names. One
of them always sees the other.
"""

import contextlib
import os
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenloom.cache.cache import Cache
from tokenloom.cache.heartbeat import has_ended, heartbeat, last_renewed, own_name
from tokenloom.errors import TokenloomError
from tokenloom.storage.disk import make_folder

# Long enough for a job that is suspended for a while, and for clocks that disagree.
LEASE_HOURS = 24
_LEASE_RENEWAL_SECONDS = 600.0
# Jobs wait for a cleaner, so one that is silent is given up on soon.
_FLAG_SECONDS = 15.0
_FLAG_RENEWAL_SECONDS = 1.0
_SINCE = "since-"
"""Starts the entry of a lease that says when it began, by the clock of the cache's file system."""


class Lease:
    """Keeps the cleaner from removing what it names, until it is garbage collected.

    In a cache that cannot be written, it does nothing.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._path = cache.root / "leases" / own_name("lease")
        self._begun = False

    def add(self, names: Iterable[str]) -> None:
        """Protects these keys and fingerprints too. Waits for any cleaner that may not have seen them."""
        with contextlib.suppress(OSError):
            if not self._begun:
                self._begin()
            with self._path.open("a") as file:
                file.writelines(f"{name}\n" for name in names)
            for flag in (self._cache.root / "cleaners").glob("cleaner-*"):
                _wait_for(flag)

    def _begin(self) -> None:
        make_folder(self._path.parent)
        with contextlib.ExitStack() as held:
            held.enter_context(self._cache.lock(self._path.name))
            held.enter_context(heartbeat(self._path, _LEASE_RENEWAL_SECONDS))
            self._path.write_text(f"{_SINCE}{int(last_renewed(self._path))}\n")
            weakref.finalize(self, _end, self._cache, self._path.name, held.pop_all(), os.getpid())
        self._begun = True


def _end(cache: Cache, name: str, held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not end its parent's lease
        with contextlib.suppress(OSError):
            held.close()
            (cache.root / "locks" / name).unlink()


def _wait_for(flag: Path) -> None:
    """Waits until a cleaner is done. The flag of a dead or silent one is removed, which stops it if it wakes."""
    renewed = None
    deadline = 0.0
    with contextlib.suppress(FileNotFoundError):
        while not has_ended(flag):
            if (now := last_renewed(flag)) != renewed:
                renewed = now
                deadline = time.monotonic() + _FLAG_SECONDS
            elif time.monotonic() > deadline:
                break
            time.sleep(0.05)
        flag.unlink()


def leased(cache: Cache) -> dict[str, Path]:
    """The names that running jobs hold, each with a lease that lists it."""
    names: dict[str, Path] = {}
    for path in (cache.root / "leases").glob("lease-*"):
        with cache.lock(path.name, wait=False) as free, contextlib.suppress(FileNotFoundError):
            if free and (has_ended(path) or time.time() - last_renewed(path) > LEASE_HOURS * 3600):
                path.unlink()
            else:
                names |= dict.fromkeys(path.read_text().split(), path)
    return names


def oldest_start(held: Iterable[str]) -> float:
    """When the first of the leases with these names began. Now, if none of them says."""
    times = (name.removeprefix(_SINCE) for name in held if name.startswith(_SINCE))
    return min([time.time(), *(int(text) for text in times if text.isdecimal())])


@dataclass(frozen=True)
class Cleaning:
    """A cleaner's turn, during which new leases wait."""

    held: dict[str, Path]
    """The names that running jobs hold, each with a lease that lists it."""
    flag: Path

    def confirm(self) -> None:
        """To be called before each removal: raises if `held` may be out of date."""
        try:
            os.utime(self.flag)
        except FileNotFoundError:
            raise TokenloomError(
                f"{self.flag.parents[1]}: a job started while this command was stalled, so it removes no more. "
                "Run it again."
            ) from None


@contextlib.contextmanager
def cleaning(cache: Cache) -> Iterator[Cleaning]:
    """Raises a cleaner's flag, and then reads the leases."""
    flag = cache.root / "cleaners" / own_name("cleaner")
    make_folder(flag.parent)
    with cache.lock("cleaning"), heartbeat(flag, _FLAG_RENEWAL_SECONDS):
        yield Cleaning(leased(cache), flag)
