"""A record's state: texts to tokenize, and numbers that pass through. Every record has the same parts."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.encode.choices.values import unpacked
from tokenloom.errors import BadRecord, TokenloomError

Schema = dict[str, tuple[str, tuple[int, ...]]]
"""For each part, under its name in a batch: "text" or a dtype, and its shape."""
TEXT = "text"


def parts(state: Any, dtype: str | None) -> dict[str, Any]:
    """With a `dtype`, a text is taken to spell numbers."""
    if dtype and isinstance(state, str):
        state = unpacked(state, "the state")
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


def _array(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BadRecord(f"{name} is neither text nor an array of numbers with rows of equal length. Mend it.")
    return array


def learn(states: list[dict[str, Any]], dtype: str | None) -> Schema:
    """Arrays keep their type. Python's numbers become int64 if all are whole, and else float32."""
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


def checked(state: dict[str, Any], schema: Schema) -> dict[str, str | Array]:
    """A text that is missing is empty. Numbers may not be missing: nothing could mark them so."""
    for name in state.keys() - schema.keys():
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
