"""Objects on any other file system that fsspec has, such as gs:// or abfs://."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.hashing import digest
from tokenloom.read.remote.base import PIECE_BYTES, Remote
from tokenloom.urls import filesystem, retried, shown, time_limit


@dataclass(eq=False, kw_only=True)
class OtherObject(Remote):
    version: str | None

    def pieces(self, start: int, stop: int | None) -> Generator[bytes]:
        system, path = filesystem(self.url)
        stop = (self.size or 0) if stop is None else stop
        for at in range(start, stop, 16 * PIECE_BYTES):
            end = min(stop, at + 16 * PIECE_BYTES)
            piece = system.cat_file(path, start=at, end=end, **time_limit(system, end - at))
            system.invalidate_cache(path)
            now = system.info(path, **time_limit(system))
            if (now["size"], _version(now)) != (self.size, self.version):
                raise self.changed()
            yield piece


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
    return next((str(info[key]) for key in ("md5Hash", "etag", "ETag", "generation") if info.get(key)), None)


def _object(url: str, info: dict[str, Any]) -> Remote:
    version, place = _version(info), None if info.get("md5Hash") else shown(url)
    content = f"object:{digest(version, info['size'], place)}" if version else None
    return OtherObject(
        url=url, name=shown(url), size=info["size"], content=content, divisible=bool(version), version=version
    )
