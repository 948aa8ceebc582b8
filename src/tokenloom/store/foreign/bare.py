"""Ids with no header, as nanoGPT and OLMo write them. OLMo's are named .npy all the same."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign import documents
from tokenloom.store.foreign.file import TokenFile, broken

if TYPE_CHECKING:
    from tokenloom.store.document_index import DocumentIndex

WRITES = ("uint16", "uint32", "uint8", "int32", "int64")


def read(data: InputFile, dtype: str | None) -> TokenFile:
    if dtype is None:
        raise TokenloomError(
            f"{data.name}: has no header and no index beside it, so the type of its ids is unknown. Set tokens: "
            "{files: ..., dtype: uint16} for nanoGPT, or uint32 for a vocabulary past 65,536. If Megatron or "
            "datatrove wrote it, put its index back."
        )
    if not data.size:
        raise broken(data, "is empty")
    count, rest = divmod(data.size, np.dtype(dtype).itemsize)
    if rest:
        raise TokenloomError(
            f"{data.name}: its {data.size:,} bytes are no whole number of {dtype} ids, so it is truncated or of "
            "another type. Check dtype, or copy it again."
        )
    return TokenFile("bin", data, dtype, 0, count)


def write(split: "DocumentIndex", prefix: Path, dtype: str) -> None:
    with open(f"{prefix}.bin", "wb") as data:
        data.writelines(piece.data for piece in documents.tokens(split, dtype))
