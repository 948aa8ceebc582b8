"""Arrow columns: the size of each value, and the values in the shape that they had as JSON."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Ints, bounds
from tokenloom.errors import BadRecord
from tokenloom.read.json_values import parse_value

_NUMBER_BYTES = 8


def without_views(kind: Any) -> Any:
    """The type with plain strings in place of views, of which even a copy holds the text of all rows."""
    if kind == pa.string_view():
        return pa.large_string()
    if kind == pa.binary_view():
        return pa.large_binary()
    if "_view" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(without_views(kind.key_type), without_views(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(without_views(kind.value_type))
    return kind


def value_bytes(column: Any) -> Ints:
    """About how many bytes each value has once it is spelled out."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return value_bytes(column.storage)
    if pa.types.is_dictionary(kind):
        sizes = np.append(value_bytes(column.dictionary), 0)
        return sizes[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_struct(kind):
        return sum(map(value_bytes, column.flatten()), np.zeros(len(column), np.int64))
    if pa.types.is_map(kind):
        return value_bytes(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_nested(kind):
        counts = column.value_lengths().fill_null(0).to_numpy()
        return np.diff(bounds(value_bytes(column.flatten()) + 1)[bounds(counts)])
    if kind in (pa.string_view(), pa.binary_view()):
        return value_bytes(column.cast(pa.large_binary()))
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        # From the offsets, since `pyarrow.compute` takes a tenth of a second to import.
        width = np.int32 if kind in (pa.string(), pa.binary()) else np.int64
        offsets = np.frombuffer(column.buffers()[1], width, column.offset + len(column) + 1)
        return np.diff(offsets[column.offset :]).astype(np.int64)
    return np.full(len(column), kind.byte_width if pa.types.is_fixed_size_binary(kind) else _NUMBER_BYTES)


def column_values(column: Any, name: str, problems: dict[int, str], mended: set[int]) -> list[Any]:
    """A value for each row. Adds the rows that cannot be read to `problems`, and those it mends to `mended`."""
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

    def parse_json(text: str) -> Any:
        value, changed = parse_value(text)
        if changed:
            mended.add(row)
        return value

    if restore := _restorer(column.type, parse_json):
        for row, value in enumerate(values):
            try:
                values[row] = _apply(restore, value)
            except BadRecord as error:
                problems.setdefault(row, f'in the "{name}" column: {error}')
    return values


def _restorer(kind: Any, parse_json: Callable[[str], Any]) -> Callable[[Any], Any] | None:
    """A function that gives a value of this type the shape it had as JSON, or None if it has that already.

    A struct has every field that any row has, with null where this one had none; a map comes as a list of pairs; and
    the JSON type comes as its text.
    """
    if isinstance(kind, pa.JsonType):
        return parse_json
    if pa.types.is_struct(kind):
        inner = {field.name: _restorer(field.type, parse_json) for field in kind}
        return lambda value: {key: _apply(inner[key], item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        of_value = _restorer(kind.item_type, parse_json)
        return lambda value: {key: _apply(of_value, item) for key, item in value}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (of_item := _restorer(kind.value_type, parse_json)):
        return lambda value: [_apply(of_item, item) for item in value]
    return None


def _apply(restore: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
