"""How anything becomes visible on disk: whole or not at all, and never in place of what is there."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def scratch(parent: Path, label: str) -> Iterator[Path]:
    """A new folder that is removed at the end, unless it was published."""
    folder = parent / f"{label}.{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(folder: Path, target: Path) -> None:
    """Renames a finished folder. Where another process was first, its folder stays: it has the same content."""
    _sync(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.rename(target)
    except OSError:
        if not target.is_dir():
            raise
    _sync(target.parent)


def withdraw(target: Path, parent: Path) -> None:
    """Removes a published folder, so that no reader finds half of it."""
    with scratch(parent, "removed") as trash, contextlib.suppress(FileNotFoundError):
        target.rename(trash / "folder")


def write_note(path: Path, data: bytes) -> None:
    """Replaces a file that only saves time, if it can."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
