"""Finding line feeds in bytes. `find` is fastest where lines are long, and numpy where they are short."""

import numpy as np

from tokenloom.arrays import Ints

_SAMPLE, _FEW = 16 << 10, 16
_AT_ONCE = 256 << 10  # numpy's comparison then stays in the processor's cache


def find_newlines(data: bytes | bytearray) -> Ints:
    if _short_lines(data):
        codes = np.frombuffer(data, np.uint8)
        starts = range(0, len(data), _AT_ONCE)
        return np.concatenate([np.flatnonzero(codes[at : at + _AT_ONCE] == 10) + at for at in starts])
    found, at = [], -1
    while (at := data.find(10, at + 1)) >= 0:
        found.append(at)
    return np.array(found, np.int64)


def count_newlines(data: bytes | bytearray) -> int:
    if len(data) <= _SAMPLE // 4:
        return data.count(b"\n")
    if not _short_lines(data):
        return len(find_newlines(data))
    codes = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(codes[at : at + _AT_ONCE] == 10)) for at in range(0, len(data), _AT_ONCE))


def _short_lines(data: bytes | bytearray) -> bool:
    return data.count(b"\n", 0, _SAMPLE) > _FEW
