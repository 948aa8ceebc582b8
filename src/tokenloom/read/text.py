"""Plain text: a document for each file, paragraph or line."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.read.chunk import MOST_FOR_ARRAYS, Chunk, Records
from tokenloom.read.columns import Column, Columns
from tokenloom.read.cutting import Parser, TextChunk, cut_chunks, line_chunks
from tokenloom.read.encoding import escaped_byte, not_utf8, unix_newlines
from tokenloom.read.inputs import ReadOptions
from tokenloom.read.newlines import count_newlines, find_newlines
from tokenloom.read.stream import TextStream, open_stream
from tokenloom.storage.input_file import InputFile

LONG_TEXT_BYTES = 8 << 20

_TO_LAST_BLANK_LINE = re.compile(rb"(?s).*\n[ \t\r]*\n")
_PARAGRAPH = re.compile(r"(?m)^[ \t\r]*[^ \t\r\n].*(?:\n[ \t\r]*[^ \t\r\n].*)*")
# For each byte, whether the UTF-8 of white space can start with it, and whether it can end with it.
_MAY_START_SPACE = np.array([byte <= 0x20 or byte in b"\xc2\xe1\xe2\xe3" for byte in range(256)])
_MAY_END_SPACE = np.array([byte <= 0x20 or byte >= 0x80 for byte in range(256)])
_ADVICE = "Set document: file, which has no limit."


@dataclass(frozen=True)
class LongText:
    """A document too long to hold in memory: a whole file, with the text that a field's pattern adds."""

    file: InputFile
    options: ReadOptions
    before: str = ""
    after: str = ""

    def pieces(self) -> Iterator[str]:
        """The text in pieces of about 2 MB, cut between any two characters. Each call reads the file again."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        if self.before:
            yield self.before
        with open_stream(self.file, self.options) as stream:
            try:
                yield from filter(None, map(decoder.decode, unix_newlines(stream.pieces())))
                decoder.decode(b"", True)
            except UnicodeDecodeError as error:
                raise TokenloomError(f"{self.file.name}: {not_utf8(error.object[error.start])}") from None
        if self.after:
            yield self.after


@dataclass(frozen=True, kw_only=True)
class LongTextChunk(Chunk):
    """A chunk whose one record is a `LongText`. It holds the text's hash, and not the text."""

    text: LongText
    content: bytes
    problem: tuple[int, str] | None

    def digest(self) -> bytes:
        return self.content

    def parse(self) -> Records:
        return Records(problems=[self.problem]) if self.problem else Records([{"text": self.text}], [1])


@dataclass(frozen=True)
class WholeText:
    """The parser for `document: file`."""

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        try:
            return Records([{"text": _decode(data, "strict")}], [first_line])
        except UnicodeDecodeError as error:
            return Records(problems=[_problem(error, first_line)])


@dataclass(frozen=True)
class TextPieces:
    """The parser for `document: paragraph` and `document: line`."""

    paragraphs: bool

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        if not self.paragraphs and len(data) <= MOST_FOR_ARRAYS:
            with contextlib.suppress(UnicodeDecodeError):
                return _lines(with_unix_newlines(data), first_line)
        return self.parse_each(data, first_line)

    def parse_each(self, data: bytes | bytearray, first_line: int) -> Records:
        """The general way, which reports each piece that is not valid UTF-8."""
        try:
            text = _decode(data, "strict")
            valid = True
        except UnicodeDecodeError:
            text = _decode(data, "surrogateescape")
            valid = False
        pieces = _paragraphs(text, first_line) if self.paragraphs else enumerate(text.split("\n"), first_line)
        values = []
        lines = []
        problems = []
        for line, piece in pieces:
            if not valid and (byte := escaped_byte(piece)) is not None:
                problems.append((line, not_utf8(byte)))
            elif piece and not piece.isspace():
                values.append({"text": piece})
                lines.append(line)
        return Records(values, lines, problems)


def chunks(stream: TextStream, options: ReadOptions, size: int) -> Iterable[Chunk]:
    if options.document == "line":
        return line_chunks(stream, size, TextPieces(paragraphs=False), _ADVICE)
    if options.document == "paragraph":
        return cut_chunks(stream, size, _after_last_paragraph, _ADVICE)
    return [_whole_file(stream, options)]


def _whole_file(stream: TextStream, options: ReadOptions) -> Chunk:
    data = stream.read(LONG_TEXT_BYTES + 1)
    if len(data) <= LONG_TEXT_BYTES:
        lines = count_newlines(data) + (not data.endswith(b"\n"))
        progress = stream.advance(last=True)
        return TextChunk(size=len(data), progress=progress, first_line=1, lines=lines, data=data, parser=WholeText())
    # One pass measures, hashes and checks it, so that a fault is known before any of it is tokenized.
    hasher = xxhash.xxh3_128()
    decoder = codecs.getincrementaldecoder("utf-8")()
    size = 0
    newlines = 0
    problem = None
    open_line = False
    later = stream.pieces()
    while True:
        try:
            if problem is None:
                decoder.decode(data, not data)
        except UnicodeDecodeError as error:
            problem = _problem(error, newlines + 1)
        if not data:
            break
        hasher.update(data)
        size += len(data)
        newlines += count_newlines(data)
        open_line = not data.endswith(b"\n")
        data = next(later, b"")
    return LongTextChunk(
        size=size,
        progress=stream.advance(last=True),
        first_line=1,
        lines=newlines + open_line,
        text=LongText(stream.file, options),
        content=hasher.digest(),
        problem=problem,
    )


def _after_last_paragraph(buffer: bytearray, last: bool) -> tuple[int, Parser]:
    found = _TO_LAST_BLANK_LINE.match(buffer)
    return found.end() if found else 0, TextPieces(paragraphs=True)


def _lines(data: bytes, first_line: int) -> Records:
    """The lines that are not blank, without a loop in Python over all of them. Raises UnicodeDecodeError."""
    if not data.isascii():
        data.decode()
    pieces = data.split(b"\n")
    ends = np.append(find_newlines(data), len(data))
    sizes = np.diff(ends, prepend=-1) - 1
    filled = sizes > 0
    # Most lines show by their first or last byte that they are more than white space. The others are decoded.
    lines = np.flatnonzero(filled)
    codes = np.frombuffer(data, np.uint8)
    doubtful = lines[_MAY_START_SPACE[codes[(ends - sizes)[lines]]] & _MAY_END_SPACE[codes[ends[lines] - 1]]]
    filled[doubtful] = [not pieces[line].decode().isspace() for line in doubtful.tolist()]
    column = Column(list(itertools.compress(pieces, filled.tobytes())), sizes=sizes[filled])
    return Records(Columns({"text": column}), np.flatnonzero(filled) + first_line)


def _paragraphs(text: str, line: int) -> Iterator[tuple[int, str]]:
    position = 0
    for found in _PARAGRAPH.finditer(text):
        line += text.count("\n", position, found.start())
        position = found.start()
        yield line, found.group()


def with_unix_newlines(data: bytes | bytearray) -> bytes:
    return bytes(data.replace(b"\r\n", b"\n") if b"\r" in data else data)


def _decode(data: bytes | bytearray, errors: str) -> str:
    return (data.replace(b"\r\n", b"\n") if b"\r" in data else data).decode(errors=errors)


def _problem(error: UnicodeDecodeError, first_line: int) -> tuple[int, str]:
    return first_line + error.object.count(b"\n", 0, error.start), not_utf8(error.object[error.start])
