"""Recognises a whole data set that was saved as one JSON object, to say so when it fails as a record."""

from typing import Any

from tokenloom.errors import printable

_USUAL_NAMES = ("data", "records", "rows", "items", "examples", "instances", "results", "documents", "train")
_REMEDY = "Save the records as JSONL, or as one array with nothing around it"


def wrapping(record: Any) -> str | None:
    """The cause and the remedy, if the record looks like many."""
    if not isinstance(record, dict) or not record:
        return None
    for name, value in record.items():
        if isinstance(value, list) and value and not any(map(_is_message, value)):
            alone = len(record) == 1 and isinstance(value[0], dict)
            if alone or str(name).lower() in _USUAL_NAMES:
                return f'this is one object with its records inside "{printable(str(name)[:60])}". {_REMEDY}.'
    columns = list(record.values())
    if all(map(_is_column, columns)) and len(set(map(len, columns))) == 1:
        return f'this is one object with a column in each field. {_REMEDY}: in pandas, to_json(orient="records").'
    return None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).lower() in ("role", "from", "content", "value") for key in value)


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):  # by row number
        return bool(value) and all(str(key).isdecimal() for key in value)
    return isinstance(value, list) and len(value) > 1 and not any(isinstance(item, dict) for item in value)
