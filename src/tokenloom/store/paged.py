"""An array of an index that is too large to check when it is opened. Each page is checked when it is first read."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenloom.arrays import Array, Ints

_PAGE_BYTES = 4096


def _shift(array: Array) -> int:
    """A page is 2**shift rows: the most that fit in _PAGE_BYTES, and at least one."""
    return max(0, (_PAGE_BYTES // (array.itemsize * math.prod(array.shape[1:]))).bit_length() - 1)


def count_pages(array: Array) -> int:
    return -(-len(array) >> _shift(array))


def page_checksums(array: Array, pages: range | list[int]) -> Array:
    """The XXH3-64 of each of these pages."""
    data = array.reshape(-1).view(np.uint8).data
    size = array.itemsize * math.prod(array.shape[1:]) << _shift(array)
    found = (xxhash.xxh3_64_intdigest(data[page * size : (page + 1) * size]) for page in pages)
    return np.fromiter(found, np.uint64, len(pages))


class Paged:
    """An array that checks its pages as they are read. At a damaged one it goes on with the sound copy from `mend`."""

    def __init__(self, array: Array, checksums: Array, mend: Callable[[], Array]) -> None:
        self.unchecked = array
        """For kernels. Whoever reads rows of it passes them to `confirm` before using what they gave."""
        self.shape = array.shape
        self.dtype = array.dtype
        self._checksums = checksums
        self._mend = mend
        self._shift = _shift(array)
        self._checked = np.zeros(len(checksums), bool)
        self._all_checked = False

    def confirm(self, rows: Array) -> bool:
        """Checks the pages of these rows. Returns False if one was damaged, and `unchecked` has been replaced."""
        if self._all_checked:
            return True
        pages = rows >> self._shift
        known = self._checked.take(pages)
        return bool(known.all()) or self._check(np.unique(pages[~known]))

    def confirm_all(self) -> None:
        self._confirm_slice(range(len(self)))
        self._all_checked = True

    def _check(self, pages: Ints) -> bool:
        if np.array_equal(page_checksums(self.unchecked, pages.tolist()), self._checksums[pages]):
            self._checked[pages] = True
            return True
        self.unchecked = self._mend()
        self._all_checked = True
        return False

    def _confirm_slice(self, rows: range) -> None:
        if rows and not self._all_checked:
            first, last = sorted((rows[0] >> self._shift, rows[-1] >> self._shift))
            for start in range(first, last + 1, 1 << 16):
                pages = start + np.flatnonzero(~self._checked[start : min(start + (1 << 16), last + 1)])
                if not self._check(pages):
                    return

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """Indexes by a number, a slice or an array of non-negative numbers, on the first axis."""
        if isinstance(rows, slice) and rows == slice(None):
            self.confirm_all()
        elif isinstance(rows, slice):
            self._confirm_slice(range(len(self))[rows])
        else:
            self.confirm(rows if isinstance(rows, np.ndarray) else np.array([range(len(self))[rows]]))
        return self.unchecked[rows]

    def take(self, rows: Ints, axis: Literal[0]) -> Array:
        self.confirm(rows)
        return self.unchecked.take(rows, axis)

    def searchsorted(self, values: Any, side: Literal["left", "right"] = "left") -> Any:
        """As numpy's. A result is right if the two entries around it are sound, so only those are checked."""
        places = self.unchecked.searchsorted(values, side)
        if self.confirm(np.clip(np.append(places, places - 1), 0, len(self) - 1)):
            return places
        return self.unchecked.searchsorted(values, side)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype, copy=copy)


IndexArray = Array | Paged
