"""Files that show, without locks, that a process is alive: the name says which, and the mtime keeps moving."""

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from tokenloom.hashing import digest


def _machine() -> str:
    """An id for the processes that see each other's pids. Containers or clones may share a host name alone."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return digest(facts)[:16]


def own_name(kind: str) -> str:
    """A new name for a file of this process."""
    return f"{kind}-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def has_ended(path: Path) -> bool:
    """Whether the file's process is known to have ended. Only its own machine can know."""
    parts = path.name.split("-")
    if os.name != "posix" or len(parts) != 4 or parts[1] != _machine() or not parts[2].isdecimal():
        return False
    try:
        os.kill(int(parts[2]), 0)  # sends nothing
    except ProcessLookupError:
        return True
    except PermissionError:  # another user's
        pass
    return False


def last_renewed(path: Path) -> float:
    with path.open("rb") as file:  # NFS asks the server on an open, and may not on a stat
        return os.fstat(file.fileno()).st_mtime


@contextlib.contextmanager
def heartbeat(path: Path, seconds: float) -> Iterator[None]:
    """Makes the file, renews it at this interval, and removes it at the end."""
    path.touch()
    running = threading.Lock()  # unlike an Event, safe to release from a finalizer
    running.acquire()

    def renew() -> None:
        while not running.acquire(timeout=seconds):
            with contextlib.suppress(OSError):
                os.utime(path)

    threading.Thread(target=renew, name="tokenloom-heartbeat", daemon=True).start()
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:  # a forked child must leave its parent's file
            running.release()
            path.unlink(missing_ok=True)
