"""The value of `decontaminate`, on a source and at the top of a recipe. docs/reference/recipe.md describes it."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.values import Text, no_flag

THRESHOLD = 0.7


def _listed(given: Any) -> Any:
    if isinstance(given, list | tuple) and not given:
        raise ValueError("the list is empty. Add to it, or remove the key")
    return (given,) if isinstance(given, str | os.PathLike) else given


def _fields(given: Any) -> Any:
    """A map, as a source's `fields` is, stands for its values."""
    return _listed(list(given.values()) if isinstance(given, Mapping) else given)


class AgainstKeys(Keys):
    """Some test files, how they are read, and how much of an item makes a match."""

    against: Annotated[tuple[Text, ...], BeforeValidator(_listed)]
    fields: Annotated[tuple[str, ...] | None, BeforeValidator(_fields)] = None
    threshold: Annotated[float, BeforeValidator(no_flag), Field(gt=0, le=1)] = THRESHOLD
    format: str | None = None
    document: Literal["file", "paragraph", "line"] = "line"
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    records_key: str | None = None


def checked_against(given: Any) -> tuple[AgainstKeys, ...]:
    """The long form of a path, a map, or a list of either."""
    return tuple(map(_one, _listed(given) if isinstance(given, list | tuple) else [given]))


def _one(given: Any) -> AgainstKeys:
    if isinstance(given, AgainstKeys):
        return given
    if isinstance(given, str | os.PathLike):
        given = {"against": given}
    if not isinstance(given, Mapping):
        raise ValueError(f"needs test files (got {given!r:.60}). Write a path, or {{against: FILES}}")
    try:
        return AgainstKeys.model_validate(dict(given))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            raise ValueError("needs test files. Add against: FILES") from None
        problem = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            problem = f"{first['loc'][0]}: {problem} (got {first['input']!r:.60})"
        raise ValueError(problem) from None


def _value(given: Any) -> tuple[AgainstKeys, ...] | Literal[False] | None:
    return given if given is None or given is False else checked_against(given)


class DecontaminateKeys(KeyGroup):
    """The test files of one source, besides those of the recipe. False exempts it from those."""

    stage: ClassVar[Stage] = "rows"

    decontaminate: Annotated[Any, BeforeValidator(_value)] = None


class DecontaminateAllKeys(KeyGroup):
    """The test files of all sources."""

    stage: ClassVar[Stage] = "run"

    decontaminate: Annotated[Any, BeforeValidator(_value)] = None
