"""How anything becomes visible on disk: whole or not at all, and never in place of what is there."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenloom.storage.folders import appears, make_folder
from tokenloom.storage.remote_folder import Place, Url

# On object storage a folder is published once its seal is there, which is written last.
_SEALS = {"shards": "shard.json", "tokenizers": "info.json", "indexes": "index.json"}


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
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
    make_folder(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _seal(target: Url) -> str:
    area, name = target.text.rstrip("/").split("/")[-2:]
    return _SEALS.get(area, "manifest.json") if re.fullmatch(r"[0-9a-f]{16,64}(-[0-9a-f]+)?", name) else "manifest.json"


def published(target: Place) -> bool:
    return (target / _seal(target)).exists() if isinstance(target, Url) else os.path.isdir(target)


def upload(folder: Path, target: Url) -> None:
    """Two writers of one name send the same bytes under it, so neither needs to know of the other."""
    seal = folder / _seal(target)
    files = [path for path in folder.rglob("*") if path.is_file() and path != seal]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: (target / path.relative_to(folder).as_posix()).upload(path), files))
    (target / seal.name).upload(seal)


def publish(folder: Path, target: Place) -> None:
    """Renames a finished folder. Where another process was first, its folder stays: it has the same content."""
    if isinstance(target, Url):
        if not published(target):
            upload(folder, target)
        return
    sync_folder(folder)
    make_folder(target.parent)
    try:
        folder.rename(target)
    except OSError as error:
        if not (appears(target) if error.errno in (errno.EEXIST, errno.ENOTEMPTY) else target.is_dir()):
            raise
    sync_folder(target.parent)


def withdraw(target: Place, parent: Path) -> None:
    """Removes a published folder, so that no reader finds half of it. Remote files stay until they are sent again."""
    if isinstance(target, Url):
        with contextlib.suppress(FileNotFoundError):
            (target / _seal(target)).remove()
        return
    with scratch(parent, "removed") as trash, contextlib.suppress(FileNotFoundError):
        target.rename(trash / "folder")


def write_note(path: Path, data: bytes | memoryview) -> None:
    """Replaces a file that only saves time, if it can."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        make_folder(path.parent)
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
