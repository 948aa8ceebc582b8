"""JSONL: one record a line."""

import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.read.chunk import Chunk, Records
from tokenloom.read.cutting import line_chunks
from tokenloom.read.json_values import is_json, parse_each, parse_lines
from tokenloom.read.stream import TextStream


@dataclass(frozen=True)
class JsonLines:
    """The parser of JSONL. It takes a chunk in one call, and goes line by line only if that fails."""

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        return parse_lines(data, first_line) or parse_each(io.BytesIO(data), itertools.count(first_line))


def holds_lines(head: bytes, named_jsonl: bool) -> bool:
    """Whether a JSON file has one record a line, judged by its `head`. Its name decides where that is unclear."""
    first, _, rest = head.lstrip().partition(b"\n")
    if first.startswith(b"["):
        return bool(rest.strip()) and is_json(first)
    if not first.startswith(b"{") or is_json(first):
        return True
    if not rest.strip():
        return named_jsonl
    # Either the first line is broken, or it opens an object that is spread over several.
    second = rest.lstrip(b"\r\n").partition(b"\n")[0]
    return (second.startswith(b"{") and is_json(second)) or (named_jsonl and not re.match(rb'\s|"', second))


def chunks(stream: TextStream, size: int) -> Iterator[Chunk]:
    return line_chunks(stream, size, JsonLines(), "Split it, and check that each record has a line of its own.")
