"""llm.c's shards, which modded-nanogpt uses too: 256 int32 (magic, version, count of tokens), then the ids."""

import struct
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign import documents
from tokenloom.store.foreign.file import TokenFile, broken, read_bytes, require_size

if TYPE_CHECKING:
    from tokenloom.store.document_index import DocumentIndex

MOST_TOKENS = (1 << 31) - 1
DEFAULT_TOKENS = 100_000_000
WRITES = ("uint16", "uint32")
_HEADER = struct.Struct("<iii1012x")
_MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
_TYPES = {magic.to_bytes(4, "little"): dtype for dtype, (magic, _) in _MAGIC_AND_VERSION.items()}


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
    dtype = _TYPES[head[:4]]
    (_, version, count) = _HEADER.unpack(head)
    if version != _MAGIC_AND_VERSION[dtype][1]:
        raise broken(
            data, f"is an llm.c file of version {version}, and only version {_MAGIC_AND_VERSION[dtype][1]} is known"
        )
    if count < 0:
        raise broken(data, f"its header counts {count:,} tokens")
    require_size(data, _HEADER.size + count * np.dtype(dtype).itemsize, "its header")
    return TokenFile("llmc", data, dtype, _HEADER.size, count)


def write(split: "DocumentIndex", prefix: Path, dtype: str, file_tokens: int) -> None:
    """Writes PREFIX_000000.bin and on, of about equal size: llm.c stops at a file that is shorter than one batch."""
    files = -(-split.tokens // file_tokens)
    pieces = documents.tokens(split, dtype)
    piece = np.zeros(0, dtype)
    for number in range(files):
        left = (split.tokens + files - 1 - number) // files
        with open(f"{prefix}_{number:0{max(6, len(str(files)))}}.bin", "wb") as data:
            data.write(_HEADER.pack(*_MAGIC_AND_VERSION[dtype], left))
            while left:
                piece = piece if len(piece) else next(pieces)
                taken = piece[:left]
                piece = piece[left:]
                data.write(taken.data)
                left -= len(taken)
