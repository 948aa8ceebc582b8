"""The types of a recipe's values."""

import os
import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def with_commas(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, not {str(value).lower()}")
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?[eE]\+?[0-9]{1,2}", value):
        return Decimal(value)  # YAML reads 1e6 as text
    return value


Text = Annotated[str, BeforeValidator(path_as_text)]
Whole = Annotated[int, BeforeValidator(no_flag), Field(ge=0, lt=1 << 62)]
Count = Annotated[int, BeforeValidator(no_flag), Field(ge=1, lt=1 << 62)]
Share = Annotated[float, BeforeValidator(no_flag), Field(ge=0, le=1)]
ShareOrAuto = Share | Literal["auto"]
SeqLen = Annotated[Count, Field(le=1 << 26)]


def name_of_value(value: object) -> str:
    """How a recipe spells a value of a column, as a key of a map or in the name of a group."""
    if value is None or value != value:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
