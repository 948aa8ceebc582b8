"""Results on stdout. All text goes through `printable`, and nothing in it is read as markup."""

import dataclasses
import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import printable


def one_line(text: str) -> str:
    """Text that can neither act on a terminal nor start a line of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(line: str = "") -> None:
    print(one_line(line))


def say_json(result: object) -> None:
    """Takes dataclasses and paths too. The output is ASCII, so that it is safe in a terminal."""
    print(json.dumps(result, indent=2, default=_plain).replace("\x7f", "\\u007f"))


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not hasattr(value, "read_bytes"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)  # a path or a URL


def cells(text: str) -> int:
    """The columns that it takes in a terminal."""
    if text.isascii():
        return len(text)
    spacing = (letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in spacing)


def say_table(rows: Sequence[Sequence[str]], align: str, indent: str = "") -> None:
    """`align` has < or > for each column."""
    safe = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cells, column)) for column in zip(*safe, strict=True)]
    for row in safe:
        gaps = [" " * (width - cells(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [cell + gap if side == "<" else gap + cell for cell, gap, side in zip(row, gaps, align, strict=True)]
        print(indent + "  ".join(padded).rstrip())


def count(number: int, noun: str) -> str:
    """1 shard, 1,024 shards."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('x') else 's'}"


def size(amount: float) -> str:
    """Bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.{0 if unit == 'B' else 1}f} {unit}"
        amount /= 1000
    return f"{amount:,.1f} TB"
