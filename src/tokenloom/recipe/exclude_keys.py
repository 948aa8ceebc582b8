"""The value of `exclude`, on a source and in a phase. docs/guides/exclude.md says what it means."""

import operator
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator

from tokenloom.recipe.key_groups import KeyGroup, Stage

LAST_LINE = (1 << 62) - 1


class Entry(NamedTuple):
    """The record that starts on a line of a file. `source` tells apart sources that have files of one name."""

    file: str
    line: int
    source: str | None = None


def _item(given: Any, number: int) -> str | Entry:
    if isinstance(given, Entry):
        return given
    if isinstance(given, str | os.PathLike):
        return str(os.fspath(given))
    if isinstance(given, Mapping):
        file = given.get("file")
        line: Any = given.get("line")
        source = given.get("source")
        is_line = hasattr(line, "__index__") and not isinstance(line, bool) and 1 <= line <= LAST_LINE
        if isinstance(file, str | os.PathLike) and is_line and isinstance(source, str | None):
            return Entry(str(os.fspath(file)), operator.index(line), source)
    raise ValueError(
        f"item {number:,} is {given!r:.80}. Write {{file: web/a.jsonl, line: 1041}}, with lines counted from 1, or "
        "the path of a file of such entries"
    )


def _items(given: Any) -> tuple[str | Entry, ...] | None:
    """Checked by hand, since a model for each of a million entries would take seconds."""
    if given is None:
        return None
    listed = given if isinstance(given, list | tuple) and not isinstance(given, Entry) else [given]
    if not listed:
        raise ValueError("the list is empty. Name a document, or remove the key")
    return tuple(_item(item, number) for number, item in enumerate(listed, 1))


Excluded = Annotated[Any, BeforeValidator(_items)]
"""None, or a tuple of entries and of paths of files that hold entries."""


class ExcludeKeys(KeyGroup):
    """The documents that a source leaves out by name."""

    stage: ClassVar[Stage] = "rows"

    exclude: Excluded = None
