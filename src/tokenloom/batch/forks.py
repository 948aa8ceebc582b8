"""Locks that a fork waits for, so that a DataLoader's worker inherits neither a held lock nor half-done work."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_listing = threading.Lock()
_held: list[threading.Lock] = []


def fork_safe_lock() -> threading.Lock:
    """Whoever holds it must not fork."""
    lock = threading.Lock()
    with _listing:
        _locks.add(lock)
    return lock


def _take() -> None:
    _listing.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().release()
    _listing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take, after_in_parent=_release, after_in_child=_release)
