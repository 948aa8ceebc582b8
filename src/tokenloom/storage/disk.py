"""Writes to a local file system, which may be shared with other machines and may lose power."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

LAG_SECONDS = 3.0
"""A network file system may take this long to show what another machine has made."""


def appears(folder: Path) -> bool:
    """Waits for a folder that is said to exist, and returns whether it can be seen."""
    deadline = time.monotonic() + LAG_SECONDS
    while not os.path.isdir(folder):
        if os.path.isfile(folder) or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)  # makes NFS look again
    return True


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Makes a folder and its parents.

    `mkdir(exist_ok=True)` alone raises if another machine was first and this one cannot see the folder yet.
    """
    if os.path.isdir(folder):
        return
    if folder.parent != folder:
        make_folder(folder.parent)
    try:
        folder.mkdir(mode, exist_ok=True)
    except FileExistsError:
        if not appears(folder):
            raise


def write_synced(path: Path, data: bytes) -> None:
    """Writes a file, and returns once it is on the disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_file(path: Path) -> None:
    """Returns once the file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Returns once the folder's list of names is on the disk."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def scratch(parent: Path, label: str) -> Iterator[Path]:
    """A new folder that is removed at the end, unless it was renamed."""
    folder = parent / f"{label}.{uuid.uuid4().hex}"
    make_folder(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_note(path: Path, data: bytes | memoryview) -> None:
    """Atomically replaces a file that only saves time. A failure is ignored."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        make_folder(path.parent)
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
