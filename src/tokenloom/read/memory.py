"""Records that are already in memory: a list, a mapping of columns, or a `datasets.Dataset`."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.read.chunk import CHUNK_BYTES, Chunk, Records
from tokenloom.read.encoding import without_surrogates
from tokenloom.read.messages import is_conversation
from tokenloom.read.names import wanted_columns

_ROWS_AT_ONCE = 256
_MENDED = b"\xc1"  # starts no MessagePack value


@dataclass(frozen=True, kw_only=True)
class MemoryChunk(Chunk):
    """A chunk of records that are Python objects already. Its `progress` counts records, since there is no file."""

    records: list[Any]
    content: bytes
    mended_lines: frozenset[int]

    def digest(self) -> bytes:
        return self.content

    def parse(self) -> Records:
        values = []
        lines = []
        problems = []
        for line, record in enumerate(self.records, self.first_line):
            if type(record) is dict:
                values.append(record)
            elif isinstance(record, str):
                values.append({"text": str(record)})
            elif isinstance(record, Mapping):
                values.append(dict(record))
            elif is_conversation(record):
                values.append({"messages": record})
            else:
                problems.append((line, f"the record is of type {type(record).__name__}. Give a dict or a string."))
                continue
            lines.append(line)
        mended = [place for place, line in enumerate(lines) if line in self.mended_lines]
        return Records(values, lines, problems, mended, borrowed=True)


def memory_chunks(records: Any, size: int = CHUNK_BYTES, wanted: frozenset[str] | None = None) -> Iterator[Chunk]:
    """Chunks of about `size` bytes, whose lines are record numbers."""
    held = list[Any]()
    hasher = xxhash.xxh3_128()
    length = 0
    line = 1
    mended: list[int] = []

    def chunk() -> Chunk:
        count = len(held)
        return MemoryChunk(
            size=length,
            progress=count,
            first_line=line,
            lines=count,
            records=held,
            content=hasher.digest(),
            mended_lines=frozenset(mended),
        )

    for record, data in _serialized(records, wanted):
        if data.startswith(_MENDED):
            mended.append(line + len(held))
        held.append(record)
        hasher.update(data)
        length += len(data)
        if length >= size:
            yield chunk()
            line += len(held)
            held = []
            hasher = xxhash.xxh3_128()
            length = 0
            mended.clear()
    if held:
        yield chunk()


def memory_digest(records: Any, wanted: frozenset[str] | None = None) -> str:
    """32 hex digits that stand for the content of the records, in their order."""
    hasher = xxhash.xxh3_128()
    for _, data in _serialized(records, wanted):
        hasher.update(data)
    return hasher.hexdigest()


def count_records(records: Any) -> int:
    return len(next(iter(records.values()), ())) if isinstance(records, Mapping) else len(records)


def _serialized(records: Any, wanted: frozenset[str] | None) -> Iterator[tuple[Any, bytes]]:
    """Each record with its MessagePack form. That starts with _MENDED if a lone surrogate had to be replaced."""
    encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
    for number, record in enumerate(_rows(records, wanted), 1):
        try:
            try:
                data = encode(record)
            except (UnicodeError, OverflowError):
                try:
                    data = encode(_without_huge_integers(record))
                except UnicodeError:
                    record = without_surrogates(record)
                    data = _MENDED + encode(_without_huge_integers(record))
        except (TypeError, AttributeError, ValueError, RecursionError, pickle.PicklingError) as error:
            raise TokenloomError(
                f"records: record {number} cannot be hashed ({error}). Keep only plain data in it."
            ) from None
        yield record, data


def _rows(records: Any, wanted: frozenset[str] | None) -> Iterator[Any]:
    if isinstance(records, Mapping):
        return _column_rows(records, wanted)
    if hasattr(records, "column_names") and hasattr(records, "with_format") and hasattr(records, "__len__"):
        return _dataset_rows(records, wanted)
    if _is_column(records):
        return (record for record in records)
    raise TokenloomError(
        f"records: cannot read a value of type {type(records).__name__}. Give a list of dicts or strings, a mapping "
        "of columns or a datasets.Dataset; save a stream to a file first."
    )


def _is_column(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _column_rows(columns: Mapping[str, Any], wanted: frozenset[str] | None) -> Iterator[dict[str, Any]]:
    for name, column in columns.items():
        if not _is_column(column):
            advice = "Give one split of it." if hasattr(column, "column_names") else "Give a list or an array."
            raise TokenloomError(f'records: the column "{name}" is of type {type(column).__name__}. {advice}')
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{name}: {len(column)}" for name, column in columns.items())
        raise TokenloomError(f"records: the columns differ in length ({found}). Give each one value for every record.")
    names = wanted_columns(list(columns), wanted)
    for start in range(0, max(lengths, default=0), _ROWS_AT_ONCE):
        parts = [columns[name][start : start + _ROWS_AT_ONCE] for name in names]
        for row in zip(*(part.tolist() if _is_vector(part) else part for part in parts), strict=True):
            yield dict(zip(names, row, strict=True))


def _is_vector(column: Any) -> bool:
    """Whether the column becomes Python values. The rows of a wider numeric array stay arrays, with their dtype."""
    return isinstance(column, np.ndarray) and (column.ndim == 1 or column.dtype.kind not in "biuf")


def _dataset_rows(dataset: Any, wanted: frozenset[str] | None) -> Iterator[dict[str, Any]]:
    if dataset.format["type"] != "custom":  # a transform is part of the data, and may need any column
        dataset = dataset.with_format(None, columns=wanted_columns(dataset.column_names, wanted))
    features = dataset.features
    for start in range(0, len(dataset), _ROWS_AT_ONCE):
        for row in _column_rows(dataset[start : start + _ROWS_AT_ONCE], None):
            yield {name: _without_null_fields(value, features.get(name)) for name, value in row.items()}


def _without_null_fields(value: Any, feature: Any) -> Any:
    """Drops the nulls with which Arrow fills the fields that a struct lacks. A `Json` feature keeps its nulls."""
    if type(value) not in (dict, list) or type(feature).__name__ == "Json":
        return value
    if type(value) is dict:
        inner = feature if isinstance(feature, dict) else {}
        return {key: _without_null_fields(item, inner.get(key)) for key, item in value.items() if item is not None}
    if {dict, list}.isdisjoint(map(type, value)):
        return value
    return [_without_null_fields(item, getattr(feature, "feature", None)) for item in value]


def _plain(value: Any) -> Any:
    """What stands for a value that MessagePack has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgspec.msgpack.Ext(1, f"{value.dtype.str}{value.shape}".encode() + value.tobytes())
    if hasattr(value, "tolist") and type(plain := value.tolist()) is not type(value):
        return plain
    return msgspec.msgpack.Ext(2, pickle.dumps(value, protocol=5))


def _without_huge_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_huge_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_huge_integers(item) for item in value]
    return msgspec.msgpack.Ext(3, hex(value).encode()) if type(value) is int and value.bit_length() > 63 else value
