"""Saves requests to the Hub, which limits them: each question is asked once, and a commit's listings are kept."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
HubListing = dict[str, tuple[int, str]]
"""The size and the Hub's hash of each file, by its path in the repository."""
Keep = Callable[[str, Callable[[], HubListing]], HubListing]
"""Gives the listing that is kept under a key, or else fetches and keeps it."""


class HubMemory:
    """The answers for one opening of a recipe. A branch is resolved once, so all its files are of one commit."""

    def __init__(self, keep: Keep = lambda key, fetch: fetch()) -> None:
        self._keep = keep
        self._answers: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def once(self, key: str, ask: Callable[[], T]) -> T:
        """Threads with the same question wait for the first, and share its answer or its error."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._answers:
                try:
                    self._answers[key] = ask()
                except Exception as error:
                    self._answers[key] = error
        if isinstance(self._answers[key], Exception):
            raise self._answers[key]
        return self._answers[key]

    def listing(self, key: str, fetch: Callable[[], HubListing]) -> HubListing:
        """A listing of a commit, which never changes."""
        return self.once(key, lambda: self._keep(key, fetch))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this the memory of look-ups, which run in a pool of threads."""
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)


_in_use: list[HubMemory] = []


def current() -> HubMemory:
    """The memory that is in use, or an empty one."""
    return next(iter(_in_use[-1:]), None) or HubMemory()
