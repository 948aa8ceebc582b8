"""Reads JSON whose records are not one to a line: one array of them, or objects one after another."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.read.chunk import Chunk, Records
from tokenloom.read.cutting import Parser, cut_chunks
from tokenloom.read.inputs import ReadOptions
from tokenloom.read.json_values import parse_each
from tokenloom.read.messages import CONTENT_KEYS, role_of
from tokenloom.read.names import squashed
from tokenloom.read.newlines import find_newlines
from tokenloom.read.stream import TextStream

_WINDOW = 512 << 10  # bounds the scanner's arrays, and keeps them in the processor's cache
_QUOTE = ord('"')
_COMMA = ord(",")
_BACKSLASH = ord("\\")
_NEWLINE = ord("\n")
_OPEN = ord("{")
_CLOSE = ord("}")
_NOT_SPACE = re.compile(rb"\S")


@dataclass(frozen=True)
class JsonSpans:
    """The parser of a chunk whose records have been located. A span includes the white space before its record."""

    starts: Ints = field(repr=False)
    stops: Ints = field(repr=False)

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        texts = []
        firsts = []
        data = bytes(data)
        for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True):
            texts.append(text := data[start:stop].lstrip())
            firsts.append(stop - len(text))
        return parse_each(texts, (first_line + np.searchsorted(find_newlines(data), firsts)).tolist())


class _Scanner:
    """Finds the ends of records from quotes, brackets and commas alone, looking at each byte once.

    In an array a record ends at a comma of depth 1 or at the closing bracket. Otherwise it ends where the depth is
    back at 0.
    """

    def __init__(self, name: str, in_array: bool) -> None:
        self.name = name
        self.in_array = in_array
        self.scanned = 0  # bytes of the buffer
        self.start = 0  # of the next record in the buffer
        self.line = 1  # on which the buffer starts
        self.newlines = 0  # in what is scanned of the buffer
        self.depth = 0
        self.opened = self.closed = self.in_string = self.escaped = False

    def boundary(self, buffer: bytearray, last: bool) -> tuple[int, Parser]:
        """Where the buffer's last whole record ends. Only the bytes that are new since the last call are scanned."""
        found = [np.zeros(0, np.int64)]
        while self.scanned < len(buffer):
            window = bytes(memoryview(buffer)[self.scanned : self.scanned + _WINDOW])
            found.append(self._scan(window, buffer) + self.scanned)
            self.scanned += len(window)
        ends = np.concatenate(found)
        starts = np.append(self.start, ends + 1)
        end = int(starts[-1]) if len(ends) else 0
        if self.closed:
            if extra := _NOT_SPACE.search(buffer, end):
                raise self._error(buffer, extra.start(), "more follows the end of the array. Keep one array in a file.")
        elif last and self.in_array:
            raise self._error(
                buffer,
                len(buffer),
                "the array is never closed, so the file is truncated or a bracket is missing. "
                "Download it again, or mend it.",
            )
        stops = ends if self.in_array else ends + 1
        if last and not self.in_array:
            stops = np.append(stops, len(buffer))  # whatever is left is blank, or a problem
        if end:
            left = buffer.count(b"\n", end)
            self.line += self.newlines - left
            self.newlines = left
            self.scanned -= end
            self.start = 0
        return end, JsonSpans(starts[: len(stops)], stops)

    def _scan(self, window: bytes, buffer: bytearray) -> Array:
        """The offsets in the window at which records end."""
        # 1. Find every bracket, comma, line feed and unescaped quote.
        # 2. Drop those inside strings, which follow an odd number of quotes.
        # 3. A running sum over the remaining brackets gives the depth, and so the ends.
        codes = np.frombuffer(window, np.uint8)
        folded = codes | 0x20  # [ and ] become { and }
        marks = np.flatnonzero(
            (folded == _OPEN) | (folded == _CLOSE) | (codes == _COMMA) | (codes == _NEWLINE) | self._quotes(codes)
        )
        symbols = codes[marks]
        inside = np.logical_xor.accumulate(symbols == _QUOTE) ^ self.in_string
        self.in_string = bool(inside[-1]) if len(marks) else self.in_string
        is_newline = symbols == _NEWLINE
        self.newlines += int(np.count_nonzero(is_newline))
        if len(broken := marks[is_newline & inside]):
            raise self._error(
                buffer,
                self.scanned + int(broken[0]),
                "not valid JSON: a string runs past the end of the line. "
                'Close it, and write a line break as \\n and a quote as \\".',
            )
        outside = ~(inside | is_newline | (symbols == _QUOTE))
        return self._ends(marks[outside], symbols[outside] | 0x20, buffer)

    def _ends(self, marks: Array, symbols: Array, buffer: bytearray) -> Array:
        """Those of the brackets and commas outside strings that end a record."""
        if self.closed or not len(marks):
            return marks[:0]
        depths = self.depth + np.cumsum((symbols == _OPEN).view(np.int8) - (symbols == _CLOSE).view(np.int8))
        self.depth = int(depths[-1])
        if depths.min() < 0:
            at = self.scanned + int(marks[np.argmax(depths < 0)])
            raise self._error(buffer, at, "not valid JSON: a bracket is closed that was never opened. Mend the file.")
        ends: Array = (depths == 0) & (symbols == _CLOSE)
        if self.in_array:
            if not self.opened:
                self.opened = True
                self.start = self.scanned + int(marks[0]) + 1
            self.closed = bool(ends.any())
            stop = int(ends.argmax()) + 1 if self.closed else len(marks)
            marks = marks[:stop]
            ends = (ends | ((depths == 1) & (symbols == _COMMA)))[:stop]
        return marks[ends]

    def _quotes(self, codes: Array) -> Array:
        """Where the quotes are that no backslash escapes."""
        quotes: Array = np.append(codes == _QUOTE, False)
        slashes = np.flatnonzero(codes == _BACKSLASH)
        if self.escaped:
            slashes = np.append(-1, slashes)
        self.escaped = False
        if len(slashes):
            # In a run of backslashes the first, the third and so on each escape the next byte.
            run_starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-3) != 1, slashes, -1))
            escaped = slashes[(slashes - run_starts) & 1 == 0] + 1
            quotes[escaped] = False
            self.escaped = bool(escaped[-1] == len(codes))
        return quotes[:-1]

    def _error(self, buffer: bytearray, at: int, message: str) -> TokenloomError:
        line = self.line + buffer.count(b"\n", 0, at)
        return TokenloomError(f"{self.name}:{line}: {message}")


def _opens_conversation(head: bytes, options: ReadOptions) -> bool:
    """Whether the array that starts here is one record. Where the recipe names a message's key, each message is one."""
    try:
        first, _ = json.JSONDecoder().raw_decode(head.lstrip()[1:].lstrip().decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    if role_of(first) is None or not options.named.isdisjoint(map(squashed, first)):
        return False
    return "text" not in first and not first.keys().isdisjoint(CONTENT_KEYS)


def chunks(stream: TextStream, options: ReadOptions, size: int) -> Iterator[Chunk]:
    in_array = stream.head.lstrip().startswith(b"[") and not _opens_conversation(stream.head, options)
    scanner = _Scanner(stream.file.name, in_array)
    return cut_chunks(
        stream, size, scanner.boundary, "Save the records as JSONL, or as one array with nothing around it."
    )
