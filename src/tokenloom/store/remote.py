"""A place on object storage, with the few things that a store needs of it. There is no rename and no lock there."""

import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom import urls

if TYPE_CHECKING:
    from tokenloom.store.downloads import Downloads

T = TypeVar("T")
_PIECE = 16 << 20


@dataclass(frozen=True, order=True)
class Url:
    """Every call is retried, and ends in a TokenloomError or FileNotFoundError if it does not succeed."""

    text: str
    downloads: "Downloads" = field(compare=False)
    """Where this machine keeps what it fetches from here."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text.rstrip('/')}/{name}", self.downloads)

    def __str__(self) -> str:
        return urls.shown(self.text)

    @property
    def name(self) -> str:
        return self.text.rstrip("/").rpartition("/")[2]

    def _call(self, action: Callable[[Any, str, dict[str, float]], T], size: int = 0) -> T:
        system, path = urls.filesystem(self.text)
        try:
            return urls.retried(self.text, lambda: action(system, path, urls.time_limit(system, size)))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from None

    def read_bytes(self) -> bytes:
        return self._call(lambda system, path, limit: system.cat_file(path, **limit), 4 << 20)

    def read(self, start: int, stop: int, check: Callable[[bytes], None] | None = None) -> bytes:
        """`check` raises urls.Transient for bytes that are wrong."""

        def action(system: Any, path: str, limit: dict[str, float]) -> bytes:
            data: bytes = system.cat_file(path, start=start, end=stop, **limit)
            if check:
                check(data)
            return data

        return self._call(action, stop - start)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return (self.read(first, min(first + _PIECE, stop)) for first in range(start, stop, _PIECE))

    def size(self) -> int:
        return int(self._call(lambda system, path, limit: system.info(path, **limit))["size"])

    def exists(self) -> bool:
        """Whether an object has exactly this name. Unlike fsspec's, never takes an outage for a no."""
        try:
            self.read(0, 1)
        except FileNotFoundError:
            return False
        return True

    def inside(self) -> list["Url"]:
        try:
            listed = self._call(lambda system, path, limit: system.ls(path, detail=False, **limit), 4 << 20)
        except FileNotFoundError:
            return []
        return sorted(self / name.rstrip("/").rpartition("/")[2] for name in listed)

    def upload(self, file: Path) -> None:
        """The object appears whole or not at all."""

        def action(system: Any, path: str, limit: dict[str, float]) -> None:
            if not limit:  # a file system with real folders
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(str(file), path, **limit)

        self._call(action, file.stat().st_size)

    def remove(self) -> None:
        self._call(lambda system, path, limit: system.rm_file(path, **limit))


Place = Path | Url


def inside(folder: Place) -> list[Place]:
    return [*folder.inside()] if isinstance(folder, Url) else [*sorted(folder.glob("*"))]


def is_file(place: Place) -> bool:
    return place.exists() if isinstance(place, Url) else os.path.isfile(place)
