"""Working arrays that move to a temporary file when they are large."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from tokenloom.arrays import Array
from tokenloom.select.selection import Scope

IN_MEMORY = 64 << 20
"""The bytes up to which one array stays in memory."""
_ZEROS = 1 << 16
"""Linux may cache a larger write as one large page, all of which a map then holds for any one value."""


@contextlib.contextmanager
def scratch(scope: Scope) -> Iterator[Path]:
    """A folder in the cache, or else, if that is read-only, in the system's place for temporary files."""
    splits = scope.stores[scope.name].whole.manifest.splits
    with scope.cache.writing(), contextlib.ExitStack() as stack:
        try:
            # This job has leased the name, so no pruning takes the folder.
            folder = stack.enter_context(scope.cache.scratch(splits[min(splits)].fingerprint))
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenloom-")))
        yield folder


def table_of(parts: Iterable[Array], columns: int, folder: Path) -> Array:
    """Rows of uint32, end to end in a mapped file that outlives the folder."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for part in parts:
            file.write(part.tobytes())
        file.flush()
        values = np.asarray(np.memmap(file, np.uint32, "r")) if file.tell() else np.zeros(0, np.uint32)
    return values.reshape(-1, columns)


class Spilled:
    """An array of zeros that can grow. `array` is another object after `reserve`."""

    def __init__(self, path: Path, dtype: DTypeLike, size: int) -> None:
        self.array: Array = np.zeros(0, dtype)
        self._path = path
        self._map: mmap.mmap | None = None
        self.reserve(size)

    def reserve(self, size: int) -> None:
        """Makes it at least this long."""
        old = self.array
        if size <= len(old):
            return
        size = max(size, len(old) + min(len(old), IN_MEMORY // old.itemsize))
        if size * old.itemsize <= IN_MEMORY:
            self.array = np.zeros(size, old.dtype)
            self.array[: len(old)] = old
            return
        with self._path.open("a+b") as file:
            if self._map is None:
                file.write(old.data)
            # The zeros are written out, since a map of a sparse file on a full disk kills the process.
            for start in range(old.nbytes, size * old.itemsize, _ZEROS):
                file.write(bytes(min(_ZEROS, size * old.itemsize - start)))
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        self.array = np.frombuffer(self._map, old.dtype)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """Its file, open for reading, or -1 while it is in memory."""
        if self._map is None:
            yield -1
            return
        with self._path.open("rb", buffering=0) as file:
            yield file.fileno()

    def release(self) -> None:
        """Takes the pages that were touched out of this process's memory. The file keeps their content."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
