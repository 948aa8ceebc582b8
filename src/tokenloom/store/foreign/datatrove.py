"""datatrove's files: bare ids in NAME.ds, and where each document ends, as uint64 tokens, in NAME.ds.index.

NAME.ds.metadata, which is optional, has "TOKENIZER|BYTES PER ID" and then the count of tokens on a line of its own.
"""

import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomWarning, printable
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign import bare, file
from tokenloom.store.foreign.file import TokenFile, beside, broken, read_array, read_bytes, require_size

_TYPES = {2: "uint16", 4: "uint32"}


def read(data: InputFile, dtype: str | None) -> TokenFile:
    if beside(data, ".loss"):
        message = "tokens: datatrove's .loss masks are not read, so every token is trained. Prepare the raw files."
        warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
    if metadata := beside(data, ".metadata"):
        said = re.match(rb"[^\n]*\|([24])\r?\n([0-9]{1,19})\b", read_bytes(metadata, 0, 1 << 13))
        if said:
            dtype = _TYPES[int(said[1])]
            require_size(data, int(said[1]) * int(said[2]), metadata.name)
    if (index := beside(data, ".index")) is None:
        return replace(bare.read(data, dtype), format="datatrove")
    if index.size % 8:
        raise broken(index, f"is truncated: its {index.size:,} bytes are no whole number of uint64")
    count = int(read_array(index, index.size - 8, "<u8", 1)[0]) if index.size else 0
    fitting = [name for size, name in _TYPES.items() if size * count == data.size]
    if not fitting or dtype not in (None, *fitting):
        raise broken(
            data,
            f"has {data.size:,} bytes, which are not the {count:,} ids of {dtype or 'uint16 or uint32'} that "
            f"{index.name} counts, so one of the two is truncated",
        )
    return TokenFile("datatrove", data, dtype or fitting[0], 0, count, index, functools.partial(_ends, index, count))


def _ends(index: InputFile, tokens: int) -> Iterator[Ints]:
    last = 0
    total = index.size // 8
    for first in range(0, total, file.ENTRIES_AT_ONCE):
        ends = read_array(index, 8 * first, "<i8", min(file.ENTRIES_AT_ONCE, total - first))
        if (wrong := (np.r_[last, ends[:-1]] > ends) | (ends > tokens)).any():
            raise broken(index, f"its ends stop rising to {tokens:,} at document {first + wrong.argmax() + 1:,}")
        last = int(ends[-1])
        yield ends
