"""A record's state: texts to tokenize, and numbers that pass through. Every record has the same parts."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.kinds.choices.values import parse_cell

Schema = dict[str, tuple[str, tuple[int, ...]]]
"""For each part, under its name in a batch: "text" or a dtype, and its shape."""
TEXT = "text"


def named_parts(state: Any, dtype: str | None) -> dict[str, Any]:
    """The state's parts under their names in a batch. With a `dtype`, a text is parsed as numbers."""
    if dtype and isinstance(state, str):
        state = parse_cell(state, "the state")
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        return {"state" if isinstance(state, str) else "state_values": state}
    found = {}
    for name, value in state.items():
        if not re.fullmatch(r"\w{1,80}", str(name), re.ASCII):
            raise BadRecord(f"the state has a part named {name!r:.60}. Use only letters, digits and _ in such names.")
        if value is not None:
            found["state_" + str(name).removeprefix("state_")] = value
    return found


def from_columns(cells: dict[str, Any], dtype: str | None) -> Any:
    """A state from several fields: one vector with a `dtype`, and else one part for each field."""
    if not dtype:
        return {re.sub(r"\W", "_", name, flags=re.ASCII): value for name, value in cells.items()}
    numbers = []
    for name, value in cells.items():
        try:
            numbers.append((int if dtype.startswith("int") else float)(value) if isinstance(value, str) else value)
        except ValueError:
            raise BadRecord(f'the "{name}" field is {value[:40]!r}, which is no {dtype}. Mend it.') from None
    return numbers


def split_result(result: Any, count: int) -> list[dict[str, Any]]:
    """The parts of each record, from what a `state_encoder` returned for `count` of them."""
    if isinstance(result, list) and len(result) == count and all(isinstance(row, Mapping) for row in result):
        return [named_parts(row, None) for row in result]
    columns = named_parts(result, None) or {"result": None}
    for name, column in columns.items():
        sized = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
        if not sized or len(column) != count:
            raise TokenloomError(
                f"state_encoder: was given {count} records, and its {name} does not have that many rows. "
                "It takes a list of records, and returns an array or a dict of arrays with one row for each."
            )
    rows = ({name: column[number] for name, column in columns.items()} for number in range(count))
    return [named_parts(row["state_values"], None) if result is columns.get("state_values") else row for row in rows]


def _array(value: Any, name: str) -> Array:
    try:
        if hasattr(value, "detach"):
            value = (value.float() if str(value.dtype).endswith("bfloat16") else value).detach().cpu()
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BadRecord(f"{name} is neither text nor an array of numbers with rows of equal length. Mend it.")
    return array


def infer_schema(states: list[dict[str, Any]], dtype: str | None) -> Schema:
    """The schema of these states. Arrays keep their type. Plain numbers are int64 if all are whole, else float32."""
    schema: Schema = {}
    for state in states:
        for name, value in state.items():
            try:
                array = None if isinstance(value, str) else _array(value, name)
            except BadRecord:
                continue  # reported with its line when it is encoded
            if array is None:
                schema.setdefault(name, (TEXT, ()))
                continue
            found = dtype or (array.dtype.name if hasattr(value, "dtype") or array.dtype.kind != "f" else "float32")
            if name not in schema or (schema[name][0] == "int64" and found == "float32"):
                schema[name] = found, schema.get(name, ("", array.shape))[1]
    for name in [name for name, (kind, _) in schema.items() if kind == TEXT]:
        if taken := {f"{name}_{end}" for end in ("ids", "mask")} & schema.keys():
            raise TokenloomError(f"the state's text and numbers would both be named {taken.pop()}. Rename one.")
    return dict(sorted(schema.items()))


def conform(state: dict[str, Any], schema: Schema) -> dict[str, str | Array]:
    """The state cast to the schema. A missing text becomes empty, and missing numbers are an error."""
    for name in sorted(state.keys() - schema.keys()):
        if not isinstance(state[name], str):
            _array(state[name], name)
        raise BadRecord(f"the record has {name}, which the first records lack. Give every record the same state.")
    result: dict[str, str | Array] = {}
    for name, (dtype, shape) in schema.items():
        value = state.get(name, "" if dtype == TEXT else None)
        if value is None or isinstance(value, str) != (dtype == TEXT):
            expected = "text" if dtype == TEXT else f"numbers of shape {shape}"
            raise BadRecord(f"{name} should be {expected}, as in the first records. Mend it.")
        if isinstance(value, str):
            result[name] = value
            continue
        array = _array(value, name)
        if array.shape != shape:
            raise BadRecord(f"{name} has the shape {array.shape}, and {shape} in the first records. Make them equal.")
        with np.errstate(all="ignore"):
            result[name] = cast = array.astype(dtype)
        if (np.isinf(cast) != np.isinf(array)).any() if cast.dtype.kind == "f" else (cast != array).any():
            raise BadRecord(f"{name} does not fit {dtype}, the type of the first records. Set state_dtype: float64.")
    return result
