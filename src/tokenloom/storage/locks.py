"""Locks on files. A holder that is killed lets go. They only spare work: all that is published is safe without them."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from tokenloom.storage.disk import make_folder

# How a file system says that it has no locks: Lustre without `flock`, NFS without its lock service, and some others.
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Holds the lock, and yields True. Without `wait`, yields False at once if another process holds it.

    On a file system without locks, everyone is told that they hold it.
    """
    import filelock

    make_folder(path.parent)
    # The fallback is a marker file, which outlives a machine that dies and would keep all others waiting.
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    held = True
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        held = False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield held
    finally:
        lock.release()
