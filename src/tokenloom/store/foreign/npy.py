"""A real .npy file, as numpy.save writes it."""

import io
import warnings
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign.file import TokenFile, broken, read_bytes, require_size

MAGIC = npy_format.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 16
# Version 3 differs from 2 only in the encoding of field names, which an array of ids does not have.
_HEADER_READERS = {
    1: npy_format.read_array_header_1_0,
    2: npy_format.read_array_header_2_0,
    3: npy_format.read_array_header_2_0,
}


def read(data: InputFile) -> TokenFile:
    head = read_bytes(data, 0, _LONGEST_HEADER)
    if not head.startswith(MAGIC):
        raise TokenloomError(f"{data.name}: has no .npy header. For bare ids, set tokens: {{format: bin, dtype: ...}}.")
    shape, dtype, offset = _parse_header(data, head)
    if dtype.kind not in "iu" or dtype.str.startswith(">"):
        raise TokenloomError(f"{data.name}: holds {dtype.str!r}, and ids are little-endian integers. Save it as such.")
    if len(shape) != 1:
        raise TokenloomError(f"{data.name}: has the shape {shape}, and ids need one axis. Save it flattened.")
    if offset % dtype.itemsize:
        raise broken(data, f"its ids start at byte {offset:,}, which is no multiple of their size")
    require_size(data, offset + shape[0] * dtype.itemsize, "its header")
    return TokenFile("npy", data, dtype.name, offset, shape[0])


def _parse_header(data: InputFile, head: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """The array's shape and type, and the offset of its data."""
    stream = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy remarks on old headers, and Python on damaged ones
            major, _ = npy_format.read_magic(stream)
            shape, _, dtype = _HEADER_READERS[major](stream)
    except Exception:  # it is parsed as a Python literal, which can fail in many ways
        raise broken(data, "its .npy header is truncated, damaged or not that of a plain array") from None
    return shape, dtype, stream.tell()
