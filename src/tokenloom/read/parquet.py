"""Reads Parquet files.

A row group's position is the sum of the stored sizes of those before it. It belongs to the portion that has that
position.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenloom.arrays import bounds
from tokenloom.errors import TokenloomError
from tokenloom.read.arrow import column_values, value_bytes, without_views
from tokenloom.read.chunk import Chunk, Portion, Records
from tokenloom.read.names import wanted_columns
from tokenloom.read.stream import PIECE_BYTES, open_bytes
from tokenloom.storage.input_file import InputFile

# A value that is stored once may stand in every row, so a row group does not say how large its rows are once read.
# They are read a few at a time, or as many as are sure to fit in `_SAFE_BYTES`, and then measured.
_FEW_ROWS = 128
_SAFE_BYTES = 16 << 20
_MOST_ROWS = 16384
_ROW_BYTES = 64  # what a row counts for beside its values


@dataclass(frozen=True, kw_only=True)
class ParquetChunk(Chunk):
    """Some rows of one row group, as an Arrow record batch."""

    batch: Any
    content: bytes

    def digest(self) -> bytes:
        return self.content

    def parse(self) -> Records:
        names = self.batch.schema.names
        problems: dict[int, str] = {}
        mended: set[int] = set()
        columns = [column_values(self.batch.column(name), name, problems, mended) for name in names]
        values = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        lines = list(range(self.first_line, self.first_line + len(values)))
        if not problems:
            return Records(values, lines, mended=sorted(mended))
        sound = [row for row in range(len(values)) if row not in problems]
        return Records(
            [values[row] for row in sound],
            [lines[row] for row in sound],
            [(lines[row], problems[row]) for row in sorted(problems)],
            [place for place, row in enumerate(sound) if row in mended],
        )


def portions(file: InputFile, size: int) -> list[Portion]:
    """Runs of whole row groups, of about `size` uncompressed bytes each."""
    with _open(file) as (_, reader):
        cuts = [0]
        held = 0
        for index, place in enumerate(_positions(reader, file)[:-1]):
            if held >= size and place > cuts[-1]:
                cuts.append(place)
                held = 0
            held += reader.metadata.row_group(index).total_byte_size
    return [Portion(start, stop) for start, stop in itertools.pairwise([*cuts, file.size])]


def rows_before(file: InputFile, portion: Portion) -> int:
    with _open(file) as (_, reader):
        earlier = [index for index, place in enumerate(_positions(reader, file)[:-1]) if place < portion.start]
        return sum(reader.metadata.row_group(index).num_rows for index in earlier)


def chunks(file: InputFile, portion: Portion, size: int, wanted: frozenset[str] | None) -> Iterator[Chunk]:
    with _open(file) as (raw, reader):
        columns = wanted_columns(reader.schema_arrow.names, wanted)
        if len(set(columns)) < len(columns):
            raise TokenloomError(f"{file.name}: two columns have the same name ({', '.join(columns)}). Rename one.")
        schema = ascii([(name, str(reader.schema_arrow.field(name).type)) for name in columns]).encode()
        line = 1
        reported = portion.start
        for index, (start, stop) in enumerate(itertools.pairwise(_positions(reader, file))):
            group = reader.metadata.row_group(index)
            if not (portion.start <= start < portion.stop and group.num_rows):
                continue
            # 1. Identify the row group by the columns that are read.
            pieces = [piece for piece in _column_chunks(group) if _belongs(piece.path_in_schema, columns)]
            content = file.identify_part(b"%d %b" % (index, schema), functools.partial(_digest, raw, pieces, schema))
            # 2. Choose a number of rows that is safe to decode at once.
            stored = max(1, sum(piece.total_uncompressed_size for piece in pieces))
            rows = min(size * group.num_rows // stored, max(_FEW_ROWS, _SAFE_BYTES // stored), _MOST_ROWS)
            # 3. Decode, and regroup the rows by their real size.
            done = 0
            batches = reader.iter_batches(max(1, rows), [index], columns, use_threads=False)
            for batch in _regrouped(map(_without_view_types, batches), size):
                done += batch.num_rows
                position = start + (stop - start) * done // group.num_rows
                yield ParquetChunk(
                    size=batch.get_total_buffer_size(),
                    progress=position - reported,
                    first_line=line,
                    lines=batch.num_rows,
                    batch=batch,
                    content=xxhash.xxh3_128_digest(b"%b %d %d" % (content, done, batch.num_rows)),
                )
                line += batch.num_rows
                reported = position
        if reported < portion.stop:  # row groups without rows
            yield ParquetChunk(
                size=0,
                progress=portion.stop - reported,
                first_line=line,
                lines=0,
                batch=pa.record_batch([], names=[]),
                content=xxhash.xxh3_128_digest(b""),
            )


def _without_view_types(batch: Any) -> Any:
    schema = pa.schema([field.with_type(without_views(field.type)) for field in batch.schema])
    return batch if schema == batch.schema else batch.cast(schema)


def _regrouped(batches: Iterator[Any], size: int) -> Iterator[Any]:
    """The same rows in batches that each end with the row that takes it to `size` bytes.

    Where they end follows from the values alone, since a task that was interrupted goes on after a number of chunks.
    """
    held = []
    held_bytes = 0
    for batch in itertools.chain(batches, [None]):
        if batch is not None:
            held.append(batch)
            held_bytes += batch.get_total_buffer_size() + _ROW_BYTES * batch.num_rows
        if not held or (batch is not None and held_bytes < 2 * size):
            continue
        rows = pa.concat_batches(held) if len(held) > 1 else held[0]
        edges = bounds(sum(map(value_bytes, rows.columns), np.full(rows.num_rows, _ROW_BYTES)))
        start = 0
        while (stop := int(np.searchsorted(edges, edges[start] + max(1, size)))) <= rows.num_rows:
            yield _copied(rows[start:stop])
            start = stop
        held = [_copied(rows[start:])] if start < rows.num_rows else []
        held_bytes = int(edges[-1] - edges[start])
    yield from held


def _copied(rows: Any) -> Any:
    """A copy of a slice, which itself would keep all of its batch in memory and take it along to a worker process."""
    return pa.concat_batches([rows])


@contextmanager
def _open(file: InputFile) -> Iterator[tuple[BinaryIO, Any]]:
    with open_bytes(file) as raw:
        if raw.read(4) != b"PAR1":
            raise TokenloomError(
                f"{file.name}: is not a Parquet file. If it is compressed, unpack it; else set format."
            )
        try:
            # Without these two, pyarrow reads a whole row group at once.
            yield raw, pq.ParquetFile(raw, buffer_size=PIECE_BYTES, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise TokenloomError(
                f"{file.name}: the Parquet file is truncated or damaged ({cause}). Download or copy it again."
            ) from None


def _column_chunks(group: Any) -> list[Any]:
    return [group.column(index) for index in range(group.num_columns)]


def _belongs(path: str, columns: list[str]) -> bool:
    return any(path == name or path.startswith(name + ".") for name in columns)


def _positions(reader: Any, file: InputFile) -> list[int]:
    """The position of each row group, and then the file's size."""
    groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
    sizes = [sum(max(0, piece.total_compressed_size) for piece in _column_chunks(group)) for group in groups]
    starts = list(itertools.accumulate(sizes, initial=0))[:-1]
    return [*(min(start, file.size - 1) for start in starts), file.size]


def _digest(raw: BinaryIO, pieces: list[Any], schema: bytes) -> bytes:
    """Hashes these column chunks as stored. Arrow's buffers will not do, since they hold arbitrary padding."""
    hasher = xxhash.xxh3_128(schema)
    for piece in pieces:
        raw.seek(min(piece.dictionary_page_offset or piece.data_page_offset, piece.data_page_offset))
        left = piece.total_compressed_size
        while left > 0 and (data := raw.read(min(left, PIECE_BYTES))):
            hasher.update(data)
            left -= len(data)
    return hasher.digest()
