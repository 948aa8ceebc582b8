"""Megatron's indexed data sets: bare ids in PREFIX.bin, and in PREFIX.idx

header     magic, version, type of the ids, S sequences, B bounds
int32[S]   the length of each sequence
int64[S]   its offset in bytes
int64[B]   the sequence with which each document starts, and then S
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Ints, bounds, expand
from tokenloom.errors import TokenloomError
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign import documents, file
from tokenloom.store.foreign.file import TokenFile, beside, broken, read_array, read_bytes, require_size

if TYPE_CHECKING:
    from tokenloom.store.document_index import DocumentIndex

MAGIC = b"MMIDIDX\0\0"
LONGEST_SEQUENCE = (1 << 31) - 1
_HEADER = struct.Struct("<9sQBQQ")
_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
_TYPES = {code: name for name, code in _CODES.items()}
# The first that holds the ids is the default.
WRITES = ("uint16", "int32", "int64", "uint8", "int8", "int16")


@dataclass(frozen=True)
class _Index:
    """The three arrays of a PREFIX.idx. Each method reads a bounded number of entries, from `first` on."""

    file: InputFile
    itemsize: int
    sequences: int
    bounds: int

    def _column(self, before: int, dtype: str, total: int, first: int) -> Ints:
        offset = _HEADER.size + before * self.sequences + first * np.dtype(dtype).itemsize
        return read_array(self.file, offset, dtype, min(file.ENTRIES_AT_ONCE, total - first)).astype(np.int64)

    def lengths(self, first: int) -> Ints:
        return self._column(0, "<i4", self.sequences, first)

    def offsets(self, first: int) -> Ints:
        return self._column(4, "<i8", self.sequences, first)

    def starts(self, first: int) -> Ints:
        return self._column(12, "<i8", self.bounds, first)


def index_of(data: InputFile) -> InputFile | None:
    return beside(data, ".idx", instead_of=".bin") if data.path.endswith(".bin") else None


def read(data: InputFile) -> TokenFile:
    """Reads only the two ends of the index. The rest is checked as `ends` goes through it."""
    if (found := index_of(data)) is None:
        raise TokenloomError(f"{data.name}: Megatron needs PREFIX.bin with PREFIX.idx beside it. Check both names.")
    head = read_bytes(found, 0, _HEADER.size)
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise TokenloomError(
            f"{found.name}: is not a Megatron index (it starts with {head[: len(MAGIC)]!r}). "
            f"To read {data.name} as bare ids, set tokens: {{format: bin, dtype: ...}}."
        )
    if len(head) < _HEADER.size:
        raise broken(found, f"is truncated: it has {len(head)} bytes, and its header alone takes {_HEADER.size}")
    _, version, code, sequences, count = _HEADER.unpack(head)
    if version != 1:
        raise broken(found, f"is a Megatron index of version {version}, and only version 1 is known")
    if code not in _TYPES:
        raise broken(found, f"its type code is {code}, which stands for no type of integer")
    size = _HEADER.size + 12 * sequences + 8 * count
    if sequences and found.size == size + sequences:
        raise TokenloomError(f"{found.name}: is multimodal (its sequences have modes). Give a data set of text alone.")
    require_size(found, size, "its header")
    index = _Index(found, np.dtype(_TYPES[code]).itemsize, sequences, count)
    end = 0
    if sequences:
        end = int(index.offsets(sequences - 1)[0]) + int(index.lengths(sequences - 1)[0]) * index.itemsize
    if end < 0 or end % index.itemsize:
        raise broken(found, f"its last sequence ends at byte {end:,}, where no id does")
    require_size(data, end, found.name)
    tokens = end // index.itemsize
    return TokenFile("megatron", data, _TYPES[code], 0, tokens, found, functools.partial(_ends, index, tokens))


def _sequence_ends(index: _Index, tokens: int) -> Iterator[tuple[int, Ints]]:
    """Checks the sequences a batch at a time. Yields the number of a batch's first one, and its edges in tokens."""
    done = 0
    for first in range(0, index.sequences, file.ENTRIES_AT_ONCE):
        lengths = index.lengths(first)
        edges = done + bounds(lengths)
        wrong = (lengths < 0) | (edges[1:] > tokens) | (index.offsets(first) != edges[:-1] * index.itemsize)
        if wrong.any():
            raise broken(index.file, f"its offsets and lengths disagree at sequence {first + wrong.argmax():,}")
        done = int(edges[-1])
        yield first, edges


def _ends(index: _Index, tokens: int) -> Iterator[Ints]:
    """Where each document ends, in tokens.

    A writer that never ends a document leaves sequences after the last bound. Those are one document each.
    """
    # The bounds and the sequences are both read in batches, and merged:
    # 1. Check that a batch of bounds rises.
    # 2. Look up those that fall in the current batch of sequences, and move to the next batch until none is left.
    # 3. After the last bound, give the end of each remaining sequence.
    parts = _sequence_ends(index, tokens)
    last = 0
    first = 0
    edges = np.zeros(1, np.int64)
    for at in range(0, index.bounds, file.ENTRIES_AT_ONCE):
        starts = index.starts(at)
        if (np.r_[last, starts[:-1]] > starts).any() or starts[-1] > index.sequences or (at == 0 and starts[0]):
            raise broken(index.file, f"its document bounds do not rise from 0 to its {index.sequences:,} sequences")
        last = int(starts[-1])
        if at == 0:  # the first bound ends no document
            starts = starts[1:]
        while len(starts):
            if known := int(np.searchsorted(starts, first + len(edges))):
                yield edges[starts[:known] - first]
                starts = starts[known:]
            else:
                first, edges = next(parts)
    yield edges[last - first + 1 :]
    yield from (edges[1:] for _, edges in parts)


def write(split: "DocumentIndex", prefix: Path, dtype: str) -> None:
    """A document is one sequence, or several where an int32 cannot hold its length."""
    with open(f"{prefix}.bin", "wb") as data:
        data.writelines(piece.data for piece in documents.tokens(split, dtype))

    def sequences() -> Iterator[tuple[Ints, Ints]]:
        for lengths in documents.lengths(split):
            counts = -(-lengths // LONGEST_SEQUENCE)
            document, number = expand(counts)
            yield counts, np.minimum(lengths[document] - number * LONGEST_SEQUENCE, LONGEST_SEQUENCE)

    with open(f"{prefix}.idx", "wb") as index:
        # One pass over the lengths for each of the three arrays. The header, which counts them, comes last.
        index.seek(_HEADER.size)
        index.writelines(lengths.astype("<i4").data for _, lengths in sequences())
        offset = total = 0
        for _, lengths in sequences():
            edges = offset + bounds(lengths) * np.dtype(dtype).itemsize
            index.write(edges[:-1].data)
            offset = int(edges[-1])
        index.write(bytes(8))
        for counts, _ in sequences():
            index.write((total + np.cumsum(counts)).data)
            total += int(counts.sum())
        index.seek(0)
        index.write(_HEADER.pack(MAGIC, 1, _CODES[dtype], total, split.count + 1))
