"""A location in this machine's file system."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.storage import disk, symlink_check
from tokenloom.storage.downloads import Downloads, Mismatch
from tokenloom.storage.location import Location
from tokenloom.storage.memory_maps import map_range

_PIECE_BYTES = 4 << 20


class LocalPath(Location):
    """A path on a local or mounted file system. A folder is published by renaming it."""

    mappable = True
    parallel_requests = 1

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def text(self) -> str:
        return str(self._path)

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def downloads(self) -> Downloads:
        raise NotImplementedError("local files are read in place")

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(self._path / name)

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        return self.text

    def as_path(self, refusal: str = "") -> Path:
        return self._path

    def children(self) -> list[Location]:
        return [LocalPath(path) for path in sorted(self._path.glob("*"))]

    def is_file(self) -> bool:
        return os.path.isfile(self._path)

    def size(self) -> int:
        return self._path.stat().st_size

    def require_inside(self, *patterns: str) -> None:
        symlink_check.require_inside(self._path, *patterns)

    def read_bytes(self) -> bytes:
        return self._path.read_bytes()

    def read(self, start: int, stop: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def pieces(self, start: int = 0) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")

    def download(self, target: Path) -> None:
        shutil.copyfile(self._path, target)

    def read_cached(self, name: str, is_sound: Callable[[bytes], bool]) -> bytes:
        return self.read_bytes()

    def map(self, header: bytes, size: int, checksum: Callable[[], str]) -> Array:
        expected = len(header) + size
        with self._path.open("rb", buffering=0) as file:
            found = os.fstat(file.fileno()).st_size
            if found != expected:
                raise Mismatch(f"it has {found:,} bytes and should have {expected:,}")
            if file.read(len(header)) != header:
                raise Mismatch("its header has changed")
            return map_range(file.fileno(), 0, expected)[len(header) :]

    def is_published(self) -> bool:
        return os.path.isdir(self._path)

    def publish(self, folder: Path) -> None:
        target = self._path
        disk.sync_folder(folder)
        disk.make_folder(target.parent)
        try:
            folder.rename(target)
        except OSError as error:
            is_taken = error.errno in (errno.EEXIST, errno.ENOTEMPTY)
            if not (disk.appears(target) if is_taken else target.is_dir()):
                raise
        disk.sync_folder(target.parent)

    def withdraw(self, trash: Path) -> None:
        with disk.scratch(trash, "removed") as folder, contextlib.suppress(FileNotFoundError):
            self._path.rename(folder / "folder")

    @contextlib.contextmanager
    def draft(self) -> Iterator[Location]:
        target = self._path.resolve()
        if target == Path.cwd() or os.path.ismount(target):
            raise TokenloomError(f"{self}: a store is renamed into place, which cannot be done here. Name a subfolder.")
        with disk.scratch(target.parent, ".tokenloom") as folder:
            yield LocalPath(folder)
            for inner in filter(Path.is_dir, folder.iterdir()):
                disk.sync_folder(inner)
            LocalPath(target).publish(folder)

    def staged(self) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self._path)

    def is_vacant(self, parts: str) -> bool:
        # A draft is written under another name, so it leaves no parts here.
        return not os.path.lexists(self._path) or (self._path.is_dir() and not any(self._path.iterdir()))

    def write_note(self, data: bytes) -> None:
        disk.write_note(self._path, data)
