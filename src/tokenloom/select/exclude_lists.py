"""Reads the entries of an `exclude`: from the recipe, from JSONL files, and from the output of `find --json`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError, printable
from tokenloom.recipe.exclude_keys import LAST_LINE, Entry
from tokenloom.storage.locate import locate
from tokenloom.storage.urls import is_url

_SPACE = re.compile(r"\s*")
_FORM = 'Write one {"file": "web/a.jsonl", "line": 1041} on each line, or the output of `tokenloom find --json`.'


class _Value(msgspec.Struct, gc=False):
    """An entry, or one output of `find --json`. Other fields are ignored."""

    file: str | None = None
    line: Annotated[int, msgspec.Meta(ge=1, le=LAST_LINE)] | None = None
    source: str | None = None
    matches: "list[_Value] | None" = None
    more_matches: bool = False


_Values = _Value | list[_Value]


@dataclass(frozen=True)
class NamedLines:
    """The entries of one list that have the same file and source."""

    file: str
    source: str | None
    lines: Ints
    """Rising, each once."""
    listed_in: str | None
    """The list's path. None for entries in the recipe."""
    folder: Path | None
    """The list's folder, if it is on a disk."""

    def describe(self, line: int) -> str:
        return printable(f"{self.file}:{line}" + (f", listed in {self.listed_in}," if self.listed_in else ""))


def read_entries(items: Sequence[str | Entry], base: Path) -> list[NamedLines]:
    """The entries of a checked `exclude`. The paths of lists start at `base`."""
    found = _by_file((item for item in items if isinstance(item, Entry)), None, None)
    for item in items:
        if isinstance(item, str):
            place = locate(item, base)
            try:
                data = place.read_bytes()
            except OSError as error:
                hint = (
                    "A document is written as {file: PATH, line: N}" if re.search(r":\d+$", item) else "Check the path"
                )
                raise TokenloomError(f"{place}: cannot read the list ({error.strerror or error}). {hint}.") from None
            folder = None if is_url(item) else place.as_path().parent
            if not (own := _by_file(_entries(_decode(data, str(place)), str(place)), str(place), folder)):
                raise TokenloomError(f"{place} names no document. Add one, or remove the key.")
            found += own
    return found


def _by_file(entries: Iterator[Any], listed_in: str | None, folder: Path | None) -> list[NamedLines]:
    lines = defaultdict(list)
    for entry in entries:
        lines[entry.file, entry.source].append(entry.line)
    return [
        NamedLines(file, source, np.unique(np.array(own, np.int64)), listed_in, folder)
        for (file, source), own in lines.items()
    ]


def _decode(data: bytes, name: str) -> str:
    """Honours a byte-order mark: PowerShell's `>` writes UTF-16."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise TokenloomError(f"{name} is not UTF-8 text. {_FORM}") from None


def _entries(text: str, name: str) -> Iterator[_Value]:
    """The entries in JSON values that follow each other, on one line each or on many."""
    try:
        for value in msgspec.json.Decoder(_Values).decode_lines(text):
            yield from _flatten(value)
    except (ValueError, RecursionError):
        raise _first_fault(text, name) from None


def _flatten(value: _Values) -> Iterator[_Value]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    elif value.more_matches:
        raise ValueError("this output of find lacks some matches. Run it again with a higher --max-matches")
    elif value.matches is not None:
        yield from _flatten(value.matches)
    elif value.file is None or value.line is None:
        raise ValueError(f'an entry has no "{"file" if value.file is None else "line"}". {_FORM.rstrip(".")}')
    else:
        yield value


def _first_fault(text: str, name: str) -> TokenloomError:
    """Reads the values again one by one, since the fast decoder does not say on which line it failed."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
            list(_flatten(msgspec.convert(value, _Values)))
            continue
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}). {_FORM}"
        except (msgspec.ValidationError, RecursionError) as error:
            problem = f"not an entry ({error}). {_FORM}"
        except ValueError as error:
            problem = f"{error}."
        line = text.count("\n", 0, start) + 1
        return TokenloomError(printable(f"{name}:{line}: {problem}"))
    return TokenloomError(f"{name}: not valid JSON. {_FORM}")
