"""Locks on files. A holder that is killed lets go. They only spare work: all that is published is safe without them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether it is held."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock, held = filelock.FileLock(path, thread_local=False), True
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        held = False
    except NotImplementedError:  # a file system without locks
        pass
    try:
        yield held
    finally:
        lock.release()
