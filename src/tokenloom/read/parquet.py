"""Parquet. A row group stands at the sum of the stored sizes of those before it, which puts it in one portion."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.read.block import Block, Portion, Records
from tokenloom.read.inputs import InputFile
from tokenloom.read.names import wanted_columns
from tokenloom.read.stream import CHUNK_BYTES, open_bytes

_MOST_ROWS = 16384  # in a block, because a dictionary-encoded column is far larger than its row group says


@dataclass(frozen=True, kw_only=True)
class ParquetBlock(Block):
    batch: Any
    content: bytes

    def digest(self) -> bytes:
        return self.content

    def parse(self) -> Records:
        names, problems = self.batch.schema.names, dict[int, str]()
        columns = [_values(column, name, problems) for name, column in zip(names, self.batch.columns, strict=True)]
        values = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        lines = list(range(self.first_line, self.first_line + len(values)))
        if not problems:
            return Records(values, lines)
        return Records(
            [value for row, value in enumerate(values) if row not in problems],
            [line for row, line in enumerate(lines) if row not in problems],
            [(lines[row], problems[row]) for row in sorted(problems)],
        )


def portions(file: InputFile, size: int) -> list[Portion]:
    with _open(file) as (_, reader):
        cuts, held = [0], 0
        for index, place in enumerate(_places(reader, file)[:-1]):
            if held >= size and place > cuts[-1]:
                cuts.append(place)
                held = 0
            held += reader.metadata.row_group(index).total_byte_size
    return [Portion(start, stop) for start, stop in itertools.pairwise([*cuts, file.size])]


def rows_before(file: InputFile, portion: Portion) -> int:
    with _open(file) as (_, reader):
        earlier = [index for index, place in enumerate(_places(reader, file)[:-1]) if place < portion.start]
        return sum(reader.metadata.row_group(index).num_rows for index in earlier)


def blocks(file: InputFile, portion: Portion, size: int, wanted: frozenset[str] | None) -> Iterator[Block]:
    with _open(file) as (raw, reader):
        columns = wanted_columns(reader.schema_arrow.names, wanted)
        if len(set(columns)) < len(columns):
            raise TokenloomError(f"{file.name}: two columns have the same name ({', '.join(columns)}). Rename one.")
        schema = ascii([(name, str(reader.schema_arrow.field(name).type)) for name in columns]).encode()
        line, reported = 1, portion.start
        for index, (start, stop) in enumerate(itertools.pairwise(_places(reader, file))):
            group = reader.metadata.row_group(index)
            if not (portion.start <= start < portion.stop and group.num_rows):
                continue
            chunks = [chunk for chunk in _chunks(group) if _belongs(chunk.path_in_schema, columns)]
            if file.remote:  # hashing would download it twice
                content = b"%b %d %b" % (file.remote.identify().encode(), index, schema)
            else:
                content = _digest(raw, chunks, schema)
            rows = size * group.num_rows // max(1, sum(chunk.total_uncompressed_size for chunk in chunks))
            done = 0
            for batch in reader.iter_batches(max(1, min(rows, _MOST_ROWS)), [index], columns, use_threads=False):
                done += batch.num_rows
                position = start + (stop - start) * done // group.num_rows
                yield ParquetBlock(
                    size=batch.nbytes,
                    progress=position - reported,
                    first_line=line,
                    lines=batch.num_rows,
                    batch=batch,
                    content=xxhash.xxh3_128_digest(b"%b %d %d" % (content, done, batch.num_rows)),
                )
                line, reported = line + batch.num_rows, position
        if reported < portion.stop:  # row groups without rows
            yield ParquetBlock(
                size=0,
                progress=portion.stop - reported,
                first_line=line,
                lines=0,
                batch=pa.record_batch([], names=[]),
                content=xxhash.xxh3_128_digest(b""),
            )


@contextmanager
def _open(file: InputFile) -> Iterator[tuple[BinaryIO, Any]]:
    with open_bytes(file) as raw:
        if raw.read(4) != b"PAR1":
            raise TokenloomError(
                f"{file.name}: is not a Parquet file. If it is compressed, unpack it; else set format."
            )
        try:
            # Without these two, pyarrow reads a whole row group at once.
            yield raw, pq.ParquetFile(raw, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise TokenloomError(
                f"{file.name}: the Parquet file is truncated or damaged ({cause}). Download or copy it again."
            ) from None


def _chunks(group: Any) -> list[Any]:
    return [group.column(index) for index in range(group.num_columns)]


def _belongs(path: str, columns: list[str]) -> bool:
    return any(path == name or path.startswith(name + ".") for name in columns)


def _places(reader: Any, file: InputFile) -> list[int]:
    """Where each row group stands, and then the file's size."""
    groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
    sizes = [sum(max(0, chunk.total_compressed_size) for chunk in _chunks(group)) for group in groups]
    starts = list(itertools.accumulate(sizes, initial=0))[:-1]
    return [*(min(start, file.size - 1) for start in starts), file.size]


def _digest(raw: BinaryIO, chunks: list[Any], schema: bytes) -> bytes:
    """Hashes the stored bytes, because Arrow's buffers hold padding that is not a function of the content."""
    hasher = xxhash.xxh3_128(schema)
    for chunk in chunks:
        raw.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
        left = chunk.total_compressed_size
        while left > 0 and (data := raw.read(min(left, CHUNK_BYTES))):
            hasher.update(data)
            left -= len(data)
    return hasher.digest()


def _values(column: Any, name: str, problems: dict[int, str]) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):  # invalid UTF-8, or a date that Python cannot hold
        values = []
        for row, value in enumerate(column):
            try:
                values.append(value.as_py())
            except (ValueError, OverflowError) as error:
                cause = "is not valid UTF-8" if isinstance(error, UnicodeError) else f"cannot be read ({error})"
                problems.setdefault(row, f'the "{name}" column {cause}. Mend or remove the row.')
                values.append(None)
    restore = _restorer(column.type)
    return [None if value is None else restore(value) for value in values] if restore else values


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """A function that gives a value of this type the shape it had as JSON, or None if it has that already.

    A struct has every field that any row has, with null where this one had none; a map comes as a list of pairs.
    """
    if pa.types.is_struct(kind):
        inner = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {key: _apply(inner[key], item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        of_value = _restorer(kind.item_type)
        return lambda value: {key: _apply(of_value, item) for key, item in value}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (of_item := _restorer(kind.value_type)):
        return lambda value: [_apply(of_item, item) for item in value]
    return None


def _apply(restore: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
