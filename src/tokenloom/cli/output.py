"""Prints results on stdout. All text goes through `printable`, and nothing in it is read as markup."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from rich import filesize
from rich.cells import cell_len

from tokenloom.errors import printable


def one_line(text: str) -> str:
    """Text that can neither act on a terminal nor start a line of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(line: str = "") -> None:
    print(one_line(line))


def say_json(result: object) -> None:
    """Prints JSON, also of dataclasses and paths. The output is ASCII, so that it is safe in a terminal."""
    print(json.dumps(result, indent=2, default=_plain).replace("\x7f", "\\u007f"))


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not hasattr(value, "read_bytes"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return str(value)  # a path or a URL


def say_table(rows: Sequence[Sequence[str]], align: str, indent: str = "") -> None:
    """Prints aligned columns. `align` has < or > for each column."""
    safe = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*safe, strict=True)]
    for row in safe:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [cell + gap if side == "<" else gap + cell for cell, gap, side in zip(row, gaps, align, strict=True)]
        print(indent + "  ".join(padded).rstrip())


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 shard" and "1,024 shards"."""
    plural = f"{noun}es" if noun.endswith("x") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def size(amount: float) -> str:
    """Bytes in decimal units."""
    return filesize.decimal(round(amount))
