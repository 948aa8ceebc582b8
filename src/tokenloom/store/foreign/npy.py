"""A real .npy file, as numpy.save writes it. The header is matched, never evaluated."""

import re

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.read import InputFile
from tokenloom.store.foreign.file import TokenFile, broken, read_bytes, require_size

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16


def read(data: InputFile) -> TokenFile:
    head = read_bytes(data, 0, _LONGEST_HEADER)
    if not head.startswith(MAGIC):
        raise TokenloomError(f"{data.name}: has no .npy header. For bare ids, set tokens: {{format: bin, dtype: ...}}.")
    start = 10 if head[6:7] == b"\x01" else 12
    offset = start + int.from_bytes(head[8:start], "little")
    text = head[start:offset].decode("latin1")
    descr = re.search(r"""['"]descr['"]: *['"]([^'"]*)['"]""", text)
    shape = re.search(r"""['"]shape['"]: *\(([0-9, ]{0,200})\)""", text)
    if head[6:7] not in (b"\x01", b"\x02", b"\x03") or offset > len(head) or not (descr and shape):
        raise broken(data, "its .npy header is truncated, damaged or not that of a plain array")
    if not re.fullmatch(r"\|[iu]1|<[iu][248]", descr[1]):
        raise TokenloomError(f"{data.name}: holds {descr[1]!r}, and ids are little-endian integers. Save it as such.")
    sizes, dtype = re.findall("[0-9]+", shape[1]), np.dtype(descr[1])
    if len(sizes) != 1:
        raise TokenloomError(f"{data.name}: has the shape ({shape[1]}), and ids need one axis. Save it flattened.")
    if offset % dtype.itemsize:
        raise broken(data, f"its ids start at byte {offset:,}, which is no multiple of their size")
    require_size(data, offset + int(sizes[0]) * dtype.itemsize, "its header")
    return TokenFile("npy", data, dtype.name, offset, int(sizes[0]))
