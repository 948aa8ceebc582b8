"""Cutting text at the ends of records: a file into portions, and a portion into chunks."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.read.chunk import MAX_RECORD_BYTES, Chunk, Portion, Records
from tokenloom.read.newlines import count_newlines
from tokenloom.read.stream import HEAD_BYTES, PIECE_BYTES, TextStream, open_bytes
from tokenloom.storage.input_file import InputFile


class Parser(Protocol):
    """Turns the bytes of one chunk into records. Its repr is part of the chunk's digest, so its name is fixed."""

    def parse(self, data: bytes | bytearray, first_line: int) -> Records: ...


@dataclass(frozen=True, kw_only=True)
class TextChunk(Chunk):
    """A chunk of UTF-8 text, with the parser of its format."""

    data: bytes | bytearray
    parser: Parser

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128(ascii(self.parser).encode())
        hasher.update(self.data)
        return hasher.digest()

    def parse(self) -> Records:
        return self.parser.parse(self.data, self.first_line)


def newlines_before(file: InputFile, offset: int) -> int:
    if not offset:
        return 0
    with open_bytes(file, offset) as raw:
        return sum(count_newlines(raw.read(min(PIECE_BYTES, offset - at))) for at in range(0, offset, PIECE_BYTES))


def line_portions(file: InputFile, size: int) -> list[Portion]:
    """Portions of whole lines, each ending with the line that takes it to `size` bytes."""
    cuts = [0]
    with open_bytes(file) as raw:
        while cuts[-1] + size < file.size:
            start = raw.seek(cuts[-1] + size - 1)
            while (part := raw.readline(HEAD_BYTES)) and not part.endswith(b"\n"):
                if raw.tell() - start > MAX_RECORD_BYTES:  # reading the last portion reports it
                    break
            if not part.endswith(b"\n") or raw.tell() >= file.size:
                break
            cuts.append(raw.tell())
    return [Portion(start, stop) for start, stop in itertools.pairwise([*cuts, file.size])]


def cut_chunks(
    stream: TextStream, size: int, boundary: Callable[[bytearray, bool], tuple[int, Parser]], advice: str
) -> Iterator[Chunk]:
    """Chunks of about `size` bytes that together hold the whole stream.

    `boundary(buffer, last)` gets bytes that start with a record. It says where the last whole record in them ends, or
    0, and how to parse up to there. With `last` nothing follows, and the chunk takes the whole buffer.
    """
    # 1. Add about `size` bytes to the buffer.
    # 2. Ask `boundary` where its last whole record ends. If none does, read more.
    # 3. Yield the bytes up to there, and keep the rest for the next chunk.
    buffer = bytearray()
    line = 1
    last = False
    while not last:
        # A long record is read in growing steps, so that searching it again each time stays linear.
        count = min(max(size, len(buffer) // 2), MAX_RECORD_BYTES + 1 - len(buffer))
        if count <= 0:
            blank = buffer[:HEAD_BYTES].removesuffix(buffer[:HEAD_BYTES].lstrip())
            line += newlines_before(stream.file, stream.portion.start) + blank.count(b"\n")
            buffer.clear()  # the traceback would keep it alive
            raise TokenloomError(
                f"{stream.file.name}:{line}: this record is over the limit of {MAX_RECORD_BYTES >> 20} MB. {advice}"
            )
        before = len(buffer)
        for part in stream.parts(count):
            buffer += part
        last = len(buffer) - before < count
        end, parser = boundary(buffer, last)
        if not (end or last):
            continue
        end = len(buffer) if last else end
        data = buffer
        buffer = data[end:]
        del data[end:]
        newlines = count_newlines(data)
        progress = stream.advance(last)
        lines = newlines + (last and bool(data) and not data.endswith(b"\n"))
        if data or progress:
            yield TextChunk(size=end, progress=progress, first_line=line, lines=lines, data=data, parser=parser)
        line += newlines


def line_chunks(stream: TextStream, size: int, parser: Parser, advice: str) -> Iterator[Chunk]:
    return cut_chunks(stream, size, lambda buffer, _: (buffer.rfind(b"\n") + 1, parser), advice)
