"""Finding line feeds in bytes. `find` is fastest where lines are long, and numpy where they are short."""

import numpy as np

from tokenloom.arrays import Ints

_SAMPLE_BYTES = 16 << 10
_FEW_LINES = 16
_BYTES_AT_ONCE = 256 << 10  # numpy's comparison then stays in the processor's cache


def find_newlines(data: bytes | bytearray) -> Ints:
    if _has_short_lines(data):
        codes = np.frombuffer(data, np.uint8)
        starts = range(0, len(data), _BYTES_AT_ONCE)
        return np.concatenate([np.flatnonzero(codes[at : at + _BYTES_AT_ONCE] == 10) + at for at in starts])
    found = []
    at = -1
    while (at := data.find(10, at + 1)) >= 0:
        found.append(at)
    return np.array(found, np.int64)


def count_newlines(data: bytes | bytearray) -> int:
    if len(data) <= 4 * _SAMPLE_BYTES:  # numpy would give up the GIL, which costs more than it saves
        return data.count(b"\n")
    if not _has_short_lines(data):
        return len(find_newlines(data))
    codes = np.frombuffer(data, np.uint8)
    return sum(
        int(np.count_nonzero(codes[at : at + _BYTES_AT_ONCE] == 10)) for at in range(0, len(data), _BYTES_AT_ONCE)
    )


def _has_short_lines(data: bytes | bytearray) -> bool:
    return data.count(b"\n", 0, _SAMPLE_BYTES) > _FEW_LINES
