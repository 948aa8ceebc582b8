"""Steers glibc's allocator while chunks pass through this process. Does nothing with another one."""

import ctypes
import sys

_KEPT = 16 << 20
# The first trim returns what the start needed: the engine's scratch and the chunks that were parsed early. The later
# ones return the gaps that open in each thread's heap. Each costs about 10 ms, as pages in use are faulted in again.
_FIRST_TRIM = 96 << 20
_BETWEEN_TRIMS = 512 << 20


class HeapTrimmer:
    """Keeps freed memory for the next chunk, and now and then returns the excess to the system."""

    def __init__(self, size: int) -> None:
        """`size` is about how many bytes will pass."""
        # Once glibc has freed this much at a time, it stops handing each chunk's memory back to the kernel.
        bytes(_KEPT)
        # A job that ends soon after the first trim would only pay for it.
        self._until_trim = _FIRST_TRIM if size > 2 * _FIRST_TRIM else _BETWEEN_TRIMS

    def passed(self, size: int) -> None:
        """Counts the bytes of one chunk."""
        self._until_trim -= size
        if self._until_trim <= 0 or size >= _KEPT:  # reading a huge record leaves gaps of several times its size
            self._until_trim = _BETWEEN_TRIMS
            if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
                trim(0)
