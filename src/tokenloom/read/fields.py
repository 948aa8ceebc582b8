"""Picking a value out of a record by a name, a dotted path or a pattern."""

import dataclasses
import difflib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.errors import BadRecord, TokenloomError, printable
from tokenloom.read.names import loose
from tokenloom.read.text import LongText

_MISSING: Any = object()
_PATTERN_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_INDEX = re.compile(r"-?[0-9]{1,18}")


class Field:
    """Reads one value from records: by name (`body`), dotted path (`answers.0.text`) or pattern (`"{a}\\n{b}"`).

    `role` is the key of `fields` that it was given for, which messages name. `roots` are the top-level fields that it
    may read. A name that differs only in letter case or outer spaces is found if only one field matches that way.
    """

    def __init__(self, spec: str, role: str) -> None:
        self.spec = spec
        self.role = role
        if not spec:
            raise TokenloomError(f"{role}: the name of the field is empty. Give a name, a dotted path or a pattern.")
        self._literals, self._paths = _split_pattern(spec, role) if re.search("[{}]", spec) else ([], [spec])
        self.roots = frozenset(head for path in self._paths for head, _ in _key_splits(path))
        self.is_pattern = bool(self._literals)

    def __repr__(self) -> str:
        return f"Field({self.spec!r}, {self.role!r})"

    def get(self, record: Mapping[str, Any]) -> Any:
        """The value as it is, null included. For a pattern, its text."""
        return self._fill_pattern(record) if self._literals else self._find(record, self.spec)

    def text(self, record: Mapping[str, Any]) -> str | LongText:
        value = record.get(self.spec)
        if type(value) is str:
            return value
        return self._as_text(self.get(record), self.spec)

    def present(self, record: Mapping[str, Any]) -> bool:
        """Whether all that the field reads is there and is not null."""
        values = (_lookup(record, path) for path in self._paths)
        return all(value is not _MISSING and value is not None for value in values)

    def _find(self, record: Mapping[str, Any], path: str) -> Any:
        value = _lookup(record, path)
        if value is _MISSING:
            raise BadRecord(self._missing_message(record, path))
        return value

    def _fill_pattern(self, record: Mapping[str, Any]) -> str | LongText:
        parts = [self._literals[0]]
        long = None
        for path, literal in zip(self._paths, self._literals[1:], strict=True):
            value = self._find(record, path)
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "\n".join(value)
            text = str(value) if _is_number(value) else self._as_text(value, path)
            if isinstance(text, str):
                parts += text, literal
            elif long is None:
                long = dataclasses.replace(text, before="".join(parts))
                parts = [literal]
            else:
                raise BadRecord(f'the "{path}" field is too long to be used twice in a pattern. Use it once.')
        return dataclasses.replace(long, after="".join(parts)) if long else "".join(parts)

    def _as_text(self, value: Any, path: str) -> str | LongText:
        if isinstance(value, LongText):
            return value
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise BadRecord(f'the "{path}" field holds bytes that are not valid UTF-8. Mend the record.') from None
        if value is None or (isinstance(value, float) and math.isnan(value)):
            raise BadRecord(
                f'the "{path}" field is {"null" if value is None else "NaN"}. Fill it, or remove the record.'
            )
        if _is_number(value):
            kind = "a number"
            better = f'"{{{path}}}"'
        elif isinstance(value, Mapping):
            kind = "an object"
            better = f"{path}.{_likeliest(value, self.role)}"
        elif isinstance(value, list | tuple | np.ndarray):
            texts = len(value) > 1 and isinstance(value[0], str)  # a pattern takes all of them, one on a line
            kind = "a list"
            better = f'"{{{path}}}"' if texts else f"{path}.0"
        else:
            kind = f"of type {type(value).__name__}"
            better = "NAME"
        raise BadRecord(f'the "{path}" field is {kind}, not text. Mend it, or set fields: {{{self.role}: {better}}}.')

    def _missing_message(self, record: Mapping[str, Any], path: str) -> str:
        # List what there is at the deepest level that the path reaches.
        prefix = ""
        rest = path
        level = record
        for head, tail in _key_splits(path)[1:]:
            if isinstance(inner := _lookup(record, head), Mapping):
                prefix = head + "."
                rest = tail or ""
                level = inner
                break
        names = [prefix + str(name)[:60] for name in level]
        listed = [*names[:20], "..."] if len(names) > 20 else names
        found = printable(", ".join(listed)) or "none"
        close = difflib.get_close_matches(rest, [str(name)[:60] for name in level], n=1, cutoff=0.75)
        if self.role == "where" or self._literals or not close:
            remedy = f"Check the name under {'where' if self.role == 'where' else 'fields'}."
        else:
            remedy = f"Set fields: {{{self.role}: {printable(prefix + close[0])}}}."
        return f'no "{path}" field (found: {found}). {remedy}'


def _split_pattern(spec: str, role: str) -> tuple[list[str], list[str]]:
    """The literal texts, and the paths that go between them."""
    literals = [""]
    paths = []
    position = 0
    for found in _PATTERN_PART.finditer(spec):
        literals[-1] += spec[position : found.start()]
        position = found.end()
        if found[1]:
            paths.append(found[1].strip())
            literals.append("")
        elif len(found[0]) == 2:
            literals[-1] += found[0][0]
        else:
            raise TokenloomError(
                f"{role}: the pattern {spec!r} has a brace without a field in it. Write a brace of the text twice."
            )
    literals[-1] += spec[position:]
    return literals, paths


def _key_splits(path: str) -> list[tuple[str, str | None]]:
    """Each way to read the path as a key and the rest, the longest key first."""
    dots = [index for index, character in enumerate(path) if character == "."] if "." in path else []
    return [(path, None), *((path[:dot], path[dot + 1 :]) for dot in reversed(dots))]


def _lookup(value: Any, path: str) -> Any:
    if type(value) is dict and path in value:
        return value[path]
    for key, rest in _key_splits(path):
        found = _child(value, key)
        if found is not _MISSING and rest is not None:
            found = _lookup(found, rest)
        if found is not _MISSING:
            return found
    return _MISSING


def _child(value: Any, key: str) -> Any:
    if isinstance(value, dict | Mapping):
        if key in value:
            return value[key]
        wanted = loose(key)
        near = [name for name in value if loose(str(name)) == wanted]
        return value[near[0]] if len(near) == 1 else _MISSING
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if is_list and _INDEX.fullmatch(key) and -len(value) <= int(key) < len(value):
        return value[int(key)]
    return _MISSING


def _is_number(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isfinite(value)
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _likeliest(record: Mapping[str, Any], name: str) -> str:
    """The field that the user most likely meant: one spelled nearly so, or else the one with the most text."""
    lengths = {str(key)[:60]: len(value) if isinstance(value, str) else -1 for key, value in record.items()}
    close = difflib.get_close_matches(name, list(lengths), n=1, cutoff=0.75)
    return close[0] if close else max(lengths, key=lengths.__getitem__, default="NAME")
