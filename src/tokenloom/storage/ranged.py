"""A remote object as a file that can be read anywhere."""

import io

from tokenloom.storage.remote_object import NoRanges, Remote

_MOST_AHEAD = 16 << 20
_FIRST_BYTES = 64 << 10
_LINE_BYTES = 16 << 10


class RangedFile(io.RawIOBase):
    """Holds the last range that it fetched, and no connection, so a slow reader is never timed out.

    Without `until` it fetches what is asked for and no more. With it, a run of consecutive reads fetches ever further
    ahead, up to that offset: a look at the start stays cheap, and a long read takes few requests.
    """

    def __init__(self, remote: Remote, size: int, until: int | None) -> None:
        self._remote, self._size, self._until = remote, size, until
        self._position = self._start = self._run = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        parts = []
        while self._position < stop:
            offset = self._hold(stop)
            parts.append(self._held[offset : stop - self._start])
            self._position += len(parts[-1])
        return b"".join(parts)

    def readline(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        line = b""
        while self._position < stop and not line.endswith(b"\n"):
            offset = self._hold(min(stop, self._position + _LINE_BYTES))
            end = self._held.find(b"\n", offset) + 1 or len(self._held)
            line += self.read(min(self._start + end, stop) - self._position)
        return line

    def _hold(self, stop: int) -> int:
        """Where the position is in what is held, after fetching up to `stop` if it was not there."""
        start, end = self._position, self._start + len(self._held)
        if not self._start <= start < end:
            self._run = self._run + len(self._held) if start == end else 0
            if self._until is not None:
                stop = max(stop, min(self._until, start + min(max(self._run // 2, _FIRST_BYTES), _MOST_AHEAD)))
            self._start, self._held = start, self._fetch(start, stop)
        return start - self._start

    def _fetch(self, start: int, stop: int) -> bytes:
        if not self._remote.refused_range:
            try:
                return self._remote.fetch(start, stop)
            except NoRanges:
                self._remote.refused_range = True
        with open(self._remote.copy(), "rb") as file:
            file.seek(start)
            return file.read(stop - start)
