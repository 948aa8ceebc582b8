"""Decodes lists and objects that a file holds as strings: JSON, or Python's repr of them, as pandas writes it."""

import ast
import json
import re
from typing import Any

from tokenloom.errors import BadRecord


def decoded(value: Any, what: str) -> Any:
    """Parses a string as JSON or as a Python literal, and passes any other value on. `what` names it in errors."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        if (found := _python_literal(value)) is not None:
            return found
        raise BadRecord(f"{what} is a string that is not valid JSON ({error}). Mend it.") from None


def _python_literal(text: str) -> list[Any] | dict[Any, Any] | None:
    if not re.match(r"[\s\[]*\{\s*'|\s*\[\s*\[\s*'", text):
        return None
    try:
        # numpy puts a line break, and no comma, between the items of an array. Inside a string it would be escaped.
        found = ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return found if isinstance(found, list | dict) else None


def decoded_list(value: Any, what: str) -> list[Any]:
    """The decoded value as a list: None gives an empty one, and a single value a list of one."""
    value = decoded(value, what)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def as_json(value: Any) -> str:
    """Serializes a message's content that is not text. Raises BadRecord if JSON cannot hold it."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=isinstance(value, dict | list))
    except (TypeError, ValueError) as error:
        raise BadRecord(f"a message's content is not text or JSON ({error}). Mend it.") from None
