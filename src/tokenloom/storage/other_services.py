"""Any other file system that fsspec has, such as gs:// or abfs://."""

import errno
import os
import tempfile
from collections.abc import Generator, Iterator
from typing import Any

from tokenloom.hashing import digest
from tokenloom.storage.clients import PIECE_BYTES, filesystem, time_limit
from tokenloom.storage.remote import Stat, Url
from tokenloom.storage.temporary_copy import no_room
from tokenloom.storage.urls import status_of
from tokenloom.storage.versions import is_encoded, strong_etag


class FsspecUrl(Url):
    """A URL that is read through fsspec's own methods. They give no version, so it is looked up after each read."""

    def _stat(self) -> Stat:
        system, path = filesystem(self.text)
        system.invalidate_cache(path)
        info = system.info(path, **time_limit(system))
        if info["type"] != "file":
            raise FileNotFoundError(str(self))
        return _describe(self, info)

    def find(self) -> tuple[Url, Stat] | None:
        system, _ = filesystem(self.text)
        system.invalidate_cache()
        return super().find()

    def stream(self, start: int, stop: int | None, expected: Stat | None) -> Generator[bytes]:
        system, path = filesystem(self.text)
        if stop is not None:
            yield self._read_range(start, stop, expected)
        elif expected:
            yield from self._read_through_a_file(expected)
        else:
            yield system.cat_file(path, **time_limit(system, 16 * PIECE_BYTES))

    def _read_range(self, start: int, stop: int, expected: Stat | None) -> bytes:
        system, path = filesystem(self.text)
        try:
            data = system.cat_file(path, start=start, end=stop, **time_limit(system, stop - start))
        except Exception as error:  # each client has exceptions of its own
            if status_of(error) != 416:
                raise
            data = b""  # the range starts past the end
        if expected:
            self._check_unchanged(expected)
        if len(data) > stop - start or (expected and len(data) < stop - start):
            raise self.no_ranges()
        return data

    def _read_through_a_file(self, expected: Stat) -> Iterator[bytes]:
        """`cat_file` would hold it all in memory, and `open` ends at the stored size."""
        system, path = filesystem(self.text)
        with tempfile.TemporaryDirectory(prefix="tokenloom-input-") as folder:
            target = os.path.join(folder, "object")
            try:
                system.get_file(path, target, **time_limit(system, expected.stored_size or 0))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise no_room(self, error) from None
                raise
            self._check_unchanged(expected)
            with open(target, "rb") as file:
                yield from iter(lambda: file.read(PIECE_BYTES), b"")

    def _check_unchanged(self, expected: Stat) -> None:
        now = self._stat()
        if (now.stored_size, now.version) != (expected.stored_size, expected.version):
            raise self.changed()

    def listed(self, prefix: str, deep: bool) -> Iterator[tuple[Url, Stat]]:
        folder = prefix.rpartition("/")[0]
        system, path = filesystem(folder)
        try:
            found = self.retried(lambda: system.find(path, maxdepth=None if deep else 1, detail=True))
        except FileNotFoundError:
            return
        for name, info in found.items():
            file = FsspecUrl(f"{folder}/{name[len(path) :].lstrip('/')}")
            if file.text.startswith(prefix):
                yield file, _describe(file, info)


def _describe(url: Url, info: dict[str, Any]) -> Stat:
    versions = (strong_etag(str(info.get(key) or "")) for key in ("md5Hash", "etag", "ETag", "generation"))
    version = next(filter(None, versions), None)
    # Under the names that gcsfs and adlfs give it.
    encoding = info.get("contentEncoding") or (info.get("content_settings") or {}).get("content_encoding")
    encoded = is_encoded(encoding)
    size = None if encoded else info["size"]
    place = None if info.get("md5Hash") else str(url)
    return Stat(
        stored_size=info["size"],
        size=size,
        version=version,
        content=f"object:{digest(version, size, place)}" if version else None,
        divisible=bool(version) and not encoded,
        encoded=encoded,
    )
