"""Objects on any other file system that fsspec has, such as gs:// or abfs://."""

import errno
import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.hashing import digest
from tokenloom.storage.remote_object import PIECE_BYTES, NoRanges, Remote
from tokenloom.storage.urls import Transient, filesystem, retried, shown, time_limit
from tokenloom.storage.versions import is_encoded, strong_etag


@dataclass(eq=False, kw_only=True)
class OtherObject(Remote):
    version: str | None
    stored_size: int

    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        if stop is None and (self.encoded or self.refused_range):
            yield from self._in_one_request()
            return
        system, path = filesystem(self.url)
        last = self.stored_size if stop is None else stop
        for at in range(start, last, 16 * PIECE_BYTES):
            end = min(last, at + 16 * PIECE_BYTES)
            piece = system.cat_file(path, start=at, end=end, **time_limit(system, end - at))
            self._check_unchanged()
            if len(piece) != end - at:
                self.refused_range = True
                raise Transient("the server does not serve parts") if stop is None else NoRanges
            yield piece

    def _in_one_request(self) -> Generator[bytes]:
        """Through a file, since `cat_file` would hold it all in memory, and `open` ends at the stored size."""
        system, path = filesystem(self.url)
        with tempfile.TemporaryDirectory(prefix="tokenloom-input-") as folder:
            target = os.path.join(folder, "object")
            try:
                system.get_file(path, target, **time_limit(system, self.stored_size))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise self.no_room(error) from None
                raise
            self._check_unchanged()
            with open(target, "rb") as file:
                yield from iter(lambda: file.read(PIECE_BYTES), b"")

    def _check_unchanged(self) -> None:
        system, path = filesystem(self.url)
        system.invalidate_cache(path)
        now = system.info(path, **time_limit(system))
        if (now["size"], _version(now)) != (self.stored_size, self.version):
            raise self.changed()


def find(url: str) -> Remote | None:
    system, path = filesystem(url)
    system.invalidate_cache()
    try:
        info = retried(url, lambda: system.info(path, **time_limit(system)))
    except FileNotFoundError:
        return None
    return _object(url, info) if info["type"] == "file" else None


def listed(prefix: str, deep: bool) -> Iterator[Remote]:
    folder = prefix.rpartition("/")[0]
    system, path = filesystem(folder)
    try:
        found = retried(prefix, lambda: system.find(path, maxdepth=None if deep else 1, detail=True))
    except FileNotFoundError:
        return
    for name, info in found.items():
        if (url := f"{folder}/{name[len(path) :].lstrip('/')}").startswith(prefix):
            yield _object(url, info)


def _version(info: dict[str, Any]) -> str | None:
    found = (strong_etag(str(info.get(key) or "")) for key in ("md5Hash", "etag", "ETag", "generation"))
    return next(filter(None, found), None)


def _content_encoding(info: dict[str, Any]) -> str | None:
    """Under the names that gcsfs and adlfs give it."""
    return info.get("contentEncoding") or (info.get("content_settings") or {}).get("content_encoding")


def _object(url: str, info: dict[str, Any]) -> Remote:
    version = _version(info)
    place = None if info.get("md5Hash") else shown(url)
    encoded = is_encoded(_content_encoding(info))
    size = None if encoded else info["size"]
    return OtherObject(
        url=url,
        name=shown(url),
        size=size,
        content=f"object:{digest(version, size, place)}" if version else None,
        divisible=bool(version) and not encoded,
        encoded=encoded,
        version=version,
        stored_size=info["size"],
    )
