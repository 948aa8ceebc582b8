"""Locks that a fork waits for, so that a DataLoader's worker inherits neither a held lock nor half-done work."""

import os
import threading
import weakref

from numba.core.compiler_lock import global_compiler_lock

_locks: "weakref.WeakSet[threading.Lock | threading.RLock]" = weakref.WeakSet()
_registry_lock = threading.Lock()
_held: "list[threading.Lock | threading.RLock]" = []


def fork_safe_lock() -> threading.Lock:
    """A lock that every fork acquires first. Its holder must not fork."""
    lock = threading.Lock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def fork_safe_rlock() -> "threading.RLock":
    """The same for a holder that runs a user's code, which may fork."""
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _acquire_all() -> None:
    """Acquires every registered lock before a fork. If one is busy, releases all and retries from that one."""
    _registry_lock.acquire()
    locks = list(_locks)
    # A thread may hold one and want another, so this never waits for one while it holds any.
    while locks:
        locks[0].acquire()
        _held.append(locks[0])
        for lock in locks[1:]:
            if not lock.acquire(blocking=False):
                break
            _held.append(lock)
        else:
            break
        _release_held()
        locks.remove(lock)
        locks.insert(0, lock)
    global_compiler_lock.acquire()  # last, since whoever compiles may hold one of ours


def _release_held() -> None:
    while _held:
        _held.pop().release()


def _release_all() -> None:
    global_compiler_lock.release()
    _release_held()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
