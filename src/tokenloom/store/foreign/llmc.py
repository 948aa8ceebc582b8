"""llm.c's shards, which modded-nanogpt uses too: 256 int32 (magic, version, count of tokens), then the ids."""

import struct
from pathlib import Path

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.read import InputFile
from tokenloom.store.foreign import documents
from tokenloom.store.foreign.file import TokenFile, broken, read_bytes, require_size
from tokenloom.store.store import Store

MOST_TOKENS = (1 << 31) - 1
USUAL_TOKENS = 100_000_000
WRITES = ("uint16", "uint32")
_HEADER = struct.Struct("<iii1012x")
_MARKS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
_TYPES = {magic.to_bytes(4, "little"): dtype for dtype, (magic, _) in _MARKS.items()}


def has_magic(head: bytes) -> bool:
    return head[:4] in _TYPES


def read(data: InputFile) -> TokenFile:
    head = read_bytes(data, 0, _HEADER.size)
    if not has_magic(head):
        raise TokenloomError(
            f"{data.name}: is not an llm.c file of tokens (it starts with {head[:4]!r}). Check format."
        )
    if len(head) < _HEADER.size:
        raise broken(data, f"is truncated: it has {len(head):,} bytes, and its header alone takes {_HEADER.size:,}")
    dtype, (_, version, count) = _TYPES[head[:4]], _HEADER.unpack(head)
    if version != _MARKS[dtype][1]:
        raise broken(data, f"is an llm.c file of version {version}, and only version {_MARKS[dtype][1]} is known")
    if count < 0:
        raise broken(data, f"its header counts {count:,} tokens")
    require_size(data, _HEADER.size + count * np.dtype(dtype).itemsize, "its header")
    return TokenFile("llmc", data, dtype, _HEADER.size, count)


def write(store: Store, prefix: Path, dtype: str, file_tokens: int) -> None:
    """PREFIX_000000.bin and on, of about equal size: llm.c stops at a file that is shorter than one batch."""
    files = -(-store.num_tokens // file_tokens)
    pieces, piece = documents.tokens(store, dtype), np.zeros(0, dtype)
    for number in range(files):
        left = (store.num_tokens + files - 1 - number) // files
        with open(f"{prefix}_{number:0{max(6, len(str(files)))}}.bin", "wb") as data:
            data.write(_HEADER.pack(*_MARKS[dtype], left))
            while left:
                piece = piece if len(piece) else next(pieces)
                taken, piece = piece[:left], piece[left:]
                data.write(taken.data)
                left -= len(taken)
