"""Parses JSON texts into records, one text each. JSONL and JSON arrays share this."""

import codecs
import gc
import itertools
import json
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from tokenloom.errors import BadRecord
from tokenloom.read.chunk import MAX_DEPTH, Records
from tokenloom.read.encoding import not_utf8, without_surrogates
from tokenloom.read.messages import is_conversation
from tokenloom.read.newlines import find_newlines

TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep. Flatten it."
_TYPE_NAMES = {list: "a list", bool: "true or false", type(None): "null"}

_decode = msgspec.json.Decoder().decode
_decode_lines = msgspec.json.Decoder().decode_lines


def parse_lines(data: bytes | bytearray, first_line: int) -> Records | None:
    """Parses all lines in one call, if each is one valid object and nothing else. Otherwise returns None.

    msgspec does not mind where lines end. But `}` and `{` with only a line break between them cannot lie inside a
    value, so where all breaks are like that and there are as many values as lines, each line has one.
    """
    if not data.startswith(b"{"):
        return None
    codes = np.frombuffer(data, np.uint8)
    breaks = find_newlines(data)
    breaks = breaks[breaks < len(data) - 1]
    ends = codes[breaks - 1 - (codes[breaks - 1] == 13)]
    if (ends != ord("}")).any() or (codes[breaks + 1] != ord("{")).any():
        return None
    try:
        values = _decode_lines(data)
    except (ValueError, RecursionError):
        return None
    if len(values) != len(breaks) + 1 or _too_deep(values):
        return None
    return Records(values, np.arange(first_line, first_line + len(values)), ahead=[])


def parse_each(texts: Iterable[bytes], lines: Iterable[int]) -> Records:
    """A record or a problem for each text that is not blank."""
    # 1. Decode each text, leniently if the strict decoder refuses it.
    # 2. Wrap a bare string or a bare list of messages in an object.
    # 3. Turn records that are nested too deeply into problems, and renumber the rest.
    values: list[Any] = []
    numbers = []
    mended = []
    problems = []  # (values before it, line, cause)
    for text, line in zip(texts, lines, strict=False):
        try:
            value = _decode(text)
        except (ValueError, RecursionError):
            if not (text := text.removeprefix(codecs.BOM_UTF8)).strip():  # joined files keep their marks
                continue
            try:
                value, changed = _decode_leniently(text)
            except BadRecord as error:
                problems.append((len(values), line, str(error)))
                continue
            if changed and isinstance(value, str | dict):
                mended.append(len(values))
        if type(value) is str:
            value = {"text": value}
        elif type(value) is not dict and is_conversation(value):
            value = {"messages": value}
        elif type(value) is not dict:
            found = _TYPE_NAMES.get(type(value), "a number")
            cause = f'the record is {found}. Write each record as an object, such as {{"text": "..."}}.'
            problems.append((len(values), line, cause))
            continue
        values.append(value)
        numbers.append(line)
    if _too_deep(values):
        shallow = [not _too_deep([value]) for value in values]
        before = list(itertools.accumulate(shallow, initial=0))
        problems += [(place, line, TOO_DEEP) for place, line in enumerate(numbers) if not shallow[place]]
        problems = sorted((before[place], line, cause) for place, line, cause in problems)
        mended = [before[place] for place in mended if shallow[place]]
        values = list(itertools.compress(values, shallow))
        numbers = list(itertools.compress(numbers, shallow))
    return Records(values, numbers, [problem[1:] for problem in problems], mended, [problem[0] for problem in problems])


def parse_value(text: str) -> tuple[Any, bool]:
    """Any one JSON value, and whether a lone surrogate in it was replaced. Raises BadRecord."""
    try:
        value = _decode(text)
        mended = False
    except (ValueError, RecursionError):
        value, mended = _decode_leniently(text.encode())
    if _too_deep([value]):
        raise BadRecord(TOO_DEEP)
    return value, mended


def is_json(text: bytes) -> bool:
    try:
        _decode_leniently(text)
    except BadRecord:
        return False
    return True


def _decode_leniently(text: bytes) -> tuple[Any, bool]:
    """Also takes what Python's json writes and msgspec refuses (NaN, Infinity, lone surrogates), and raw tabs.

    Returns the value, and whether a lone surrogate in it was replaced.
    """
    try:
        written = json.loads(text.decode(), strict=False)
        value = without_surrogates(written)
        return value, value is not written and value != written
    except UnicodeDecodeError as error:
        raise BadRecord(not_utf8(text[error.start])) from None
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        found = error.doc[error.pos : error.pos + 20].strip()
        where = f"at character {error.pos + 1} of the record, {found!r}" if found else "where the record ends"
        raise BadRecord(f"not valid JSON ({cause[0].lower()}{cause[1:]} {where}). Mend or remove it.") from None
    except ValueError:
        raise BadRecord("holds a number with thousands of digits. Write it as a string.") from None


def _too_deep(values: list[Any]) -> bool:
    """Whether any of the values is nested more than MAX_DEPTH levels deep."""
    # The collector lists the items of all dicts and lists of one level in a single call, at 10 ns an item.
    for _ in range(MAX_DEPTH):
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, dict | list) for value in values)
