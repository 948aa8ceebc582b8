"""Measures the values of Arrow columns, and converts them to the Python values that JSON would give."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Ints, bounds
from tokenloom.errors import BadRecord
from tokenloom.read.json_values import parse_value

_NUMBER_BYTES = 8


def without_views(data_type: Any) -> Any:
    """The type with plain strings in place of views. Even a copied slice of views holds the text of all rows."""
    if data_type == pa.string_view():
        return pa.large_string()
    if data_type == pa.binary_view():
        return pa.large_binary()
    if "_view" not in str(data_type):
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(without_views(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(without_views(data_type.key_type), without_views(data_type.item_type))
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return pa.large_list(without_views(data_type.value_type))
    return data_type


def value_bytes(column: Any) -> Ints:
    """About how many bytes each value takes once dictionaries and views are expanded."""
    data_type = column.type
    if isinstance(data_type, pa.BaseExtensionType):
        return value_bytes(column.storage)
    if pa.types.is_dictionary(data_type):
        sizes = np.append(value_bytes(column.dictionary), 0)
        return sizes[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_struct(data_type):
        return sum(map(value_bytes, column.flatten()), np.zeros(len(column), np.int64))
    if pa.types.is_map(data_type):
        return value_bytes(column.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field]))))
    if pa.types.is_nested(data_type):
        counts = column.value_lengths().fill_null(0).to_numpy()
        return np.diff(bounds(value_bytes(column.flatten()) + 1)[bounds(counts)])
    if data_type in (pa.string_view(), pa.binary_view()):
        return value_bytes(column.cast(pa.large_binary()))
    if data_type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        # From the offsets, since `pyarrow.compute` takes a tenth of a second to import.
        width = np.int32 if data_type in (pa.string(), pa.binary()) else np.int64
        offsets = np.frombuffer(column.buffers()[1], width, column.offset + len(column) + 1)
        return np.diff(offsets[column.offset :]).astype(np.int64)
    return np.full(len(column), data_type.byte_width if pa.types.is_fixed_size_binary(data_type) else _NUMBER_BYTES)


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


def _restorer(data_type: Any, parse_json: Callable[[str], Any]) -> Callable[[Any], Any] | None:
    """A function that gives a value of this type the shape it had as JSON, or None if it has that already.

    A struct has every field that any row has, with null where this one had none; a map comes as a list of pairs; and
    the JSON type comes as its text.
    """
    if isinstance(data_type, pa.JsonType):
        return parse_json
    if pa.types.is_struct(data_type):
        inner = {field.name: _restorer(field.type, parse_json) for field in data_type}
        return lambda value: {key: _apply(inner[key], item) for key, item in value.items() if item is not None}
    if pa.types.is_map(data_type):
        of_value = _restorer(data_type.item_type, parse_json)
        return lambda value: {key: _apply(of_value, item) for key, item in value}
    if (
        pa.types.is_nested(data_type)
        and hasattr(data_type, "value_type")
        and (of_item := _restorer(data_type.value_type, parse_json))
    ):
        return lambda value: [_apply(of_item, item) for item in value]
    return None


def _apply(restore: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
