"""A place on object storage, with the few things that a store needs of it. There is no rename and no lock there."""

import errno
import os
import ssl
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom.errors import TokenloomError
from tokenloom.storage import urls

if TYPE_CHECKING:
    from tokenloom.storage.downloads import Downloads

T = TypeVar("T")
_PIECE = 16 << 20


@dataclass(frozen=True, order=True)
class Url:
    """Every call is retried, and ends in a TokenloomError or FileNotFoundError if it does not succeed."""

    text: str
    downloads: "Downloads" = field(compare=False)
    """Where this machine keeps what it fetches from here."""

    def __truediv__(self, name: str) -> "Url":
        folder, mark, query = self.text.partition("?") if self._on_web else (self.text, "", "")
        return Url(f"{folder.rstrip('/')}/{name}{mark}{query}", self.downloads)

    def __str__(self) -> str:
        return urls.shown(self.text)

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def _on_web(self) -> bool:
        return self.text.lower().startswith(("http://", "https://"))

    def _call(self, action: Callable[[Any, str, dict[str, float]], T], size: int = 0) -> T:
        system, path = urls.filesystem(self.text)

        def attempt() -> T:
            try:
                return action(system, path, urls.time_limit(system, size))
            except Exception as error:
                if _code(error) == "NoSuchBucket":
                    bucket = "/".join(str(self).split("/")[:3])
                    raise urls.Unreachable(f"{bucket}: no such bucket. Check the URL and the endpoint.") from None
                if isinstance(error, ssl.SSLCertVerificationError):
                    remedy = "If it is your own, set SSL_CERT_FILE to its authority's certificate."
                    raise urls.Unreachable(f"{self}: the server's certificate is not trusted. {remedy}") from None
                raise

        try:
            return urls.retried(self.text, attempt)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from None

    def read_bytes(self) -> bytes:
        # Without a start, s3fs spends a request on the size.
        start = None if self._on_web else 0
        return self._call(lambda system, path, limit: _cat(system, path, start, None, limit), _PIECE)

    def read(self, start: int, stop: int, check: Callable[[bytes], None] | None = None) -> bytes:
        """Gives fewer bytes where the object ends early. `check` raises urls.Transient for bytes that are wrong."""

        def action(system: Any, path: str, limit: dict[str, float]) -> bytes:
            data = _cat(system, path, start, stop, limit)
            if len(data) > stop - start:
                raise urls.Unreachable(
                    f"{self}: the server sends the whole file when asked for a part. Serve the store from one that "
                    "supports Range requests, or download it."
                )
            if check:
                check(data)
            return data

        return self._call(action, stop - start)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return (self.read(first, min(first + _PIECE, stop)) for first in range(start, stop, _PIECE))

    def size(self) -> int:
        size = self._call(lambda system, path, limit: system.info(path, **limit))["size"]
        return len(self.read_bytes()) if size is None else int(size)  # a web server need not say

    def exists(self) -> bool:
        """Whether an object has exactly this name. Unlike fsspec's, never takes an outage for a no."""
        try:
            self._call(lambda system, path, limit: _cat(system, path, 0, 1, limit))
        except FileNotFoundError:
            return False
        return True

    def inside(self) -> list["Url"]:
        """A web server cannot be asked, and gives nothing."""
        if self._on_web:
            return []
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

        self._require_writable()
        self._call(action, file.stat().st_size)

    def _require_writable(self) -> None:
        if self._on_web:
            raise TokenloomError(f"{self}: a web server can only be read. Write to a folder or to object storage.")

    def remove(self) -> None:
        self._require_writable()
        self._call(lambda system, path, limit: system.rm_file(path, **limit))


def _code(error: Exception) -> str | None:
    """S3's name for an error."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _cat(system: Any, path: str, start: int | None, stop: int | None, limit: dict[str, float]) -> bytes:
    """Servers refuse a range that starts past the end. That is an answer, and not worth another try."""
    try:
        return system.cat_file(path, start=start, end=stop, **limit)
    except Exception as error:
        if _code(error) == "InvalidRange" or getattr(error, "status", None) == 416:
            return b""
        raise


Place = Path | Url


def inside(folder: Place) -> list[Place]:
    return [*folder.inside()] if isinstance(folder, Url) else [*sorted(folder.glob("*"))]


def is_file(place: Place) -> bool:
    return place.exists() if isinstance(place, Url) else os.path.isfile(place)
