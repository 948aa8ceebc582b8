"""A seekable stream over a function that reads ranges."""

import io
from collections.abc import Callable

_MOST_AHEAD = 16 << 20
_FIRST_BYTES = 64 << 10
_LINE_BYTES = 16 << 10


class RangedFile(io.RawIOBase):
    """A remote file as a stream. It holds its last range and no connection, so a slow reader is never timed out.

    Without `until` it fetches what is asked for and no more. With it, a run of consecutive reads fetches ever further
    ahead, up to that offset: a look at the start stays cheap, and a long read takes few requests.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, until: int | None) -> None:
        self._fetch = fetch
        self._size = size
        self._until = until
        self._position = 0
        self._held = b""
        self._start = 0
        """The offset of what is held."""
        self._run = 0
        """The bytes that were fetched consecutively before it."""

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
        """Fetches up to `stop` unless the position is held already. Returns its offset in what is held."""
        start = self._position
        end = self._start + len(self._held)
        if not self._start <= start < end:
            self._run = self._run + len(self._held) if start == end else 0
            if self._until is not None:
                stop = max(stop, min(self._until, start + min(max(self._run // 2, _FIRST_BYTES), _MOST_AHEAD)))
            self._start = start
            self._held = self._fetch(start, stop)
        return start - self._start
