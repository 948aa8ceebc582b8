"""What every format is read into: ids that lie end to end in one file, and perhaps where its documents end."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError, changed_while_read
from tokenloom.storage.input_file import InputFile

# How many tokens, and how many entries of an index, are in memory at once.
TOKENS_AT_ONCE = 1 << 20
ENTRIES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class TokenFile:
    """Where the ids are in another tool's file, and how to find its documents."""

    format: str
    data: InputFile
    dtype: str
    offset: int
    """Bytes before the first id."""
    count: int
    index: InputFile | None = None
    ends: Callable[[], Iterator[Ints]] | None = None
    """Gives where each document ends, in tokens. It raises unless the ends never fall and the last is `count`."""

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def read(self, start: int, stop: int) -> Array:
        return read_array(self.data, self.offset + start * self.itemsize, self.dtype, stop - start)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """These tokens, a bounded number at a time, as (position, ids)."""
        for at in range(start, stop, TOKENS_AT_ONCE):
            yield at, self.read(at, min(at + TOKENS_AT_ONCE, stop))


def read_bytes(file: InputFile, offset: int, size: int) -> bytes:
    """A range of a file, or less of it where the file ends."""
    try:
        with open(file.path, "rb") as opened:
            opened.seek(offset)
            return opened.read(size)
    except OSError as error:
        raise TokenloomError(f"{file.name}: cannot be read ({error.strerror}). Check its permissions.") from None


def read_array(file: InputFile, offset: int, dtype: DTypeLike, count: int) -> Array:
    size = count * np.dtype(dtype).itemsize
    if len(data := read_bytes(file, offset, size)) != size:
        raise changed_while_read(file.name)
    return np.frombuffer(data, dtype)


def beside(file: InputFile, ending: str, instead_of: str = "") -> InputFile | None:
    """The file whose name differs from this one's by an ending, if there is one."""
    path, name = (text.removesuffix(instead_of) + ending for text in (file.path, file.name))
    return InputFile.at(path, name) if os.path.isfile(path) else None


def broken(file: InputFile, fault: str) -> TokenloomError:
    """The error for a damaged token file."""
    return TokenloomError(f"{file.name}: {fault}. Copy it again, or write it again with the tool that made it.")


def require_size(file: InputFile, size: int, witness: str) -> None:
    """Raises unless the file has this size. `witness` names what says that it should."""
    if file.size != size:
        state = "truncated" if file.size < size else "too long"
        raise broken(file, f"is {state}: it has {file.size:,} bytes, and by {witness} it should have {size:,}")
