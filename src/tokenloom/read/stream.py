"""Opens an input file, and reads it as UTF-8 whatever its compression and encoding."""

import codecs
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tokenloom.errors import TokenloomError
from tokenloom.read.chunk import Portion
from tokenloom.read.compression import CorruptArchive, decompressor
from tokenloom.read.encoding import detect_encoding, to_utf8, unix_newlines
from tokenloom.read.inputs import ReadOptions, named_type
from tokenloom.storage.input_file import InputFile

HEAD_BYTES = 64 << 10
PIECE_BYTES = 2 << 20

_LFS_POINTER = rb"version https://git-lfs\.github\.com/spec/"
_OTHER_CONTENT = (
    (re.compile(rb"PK\x03\x04"), "is a zip archive or a spreadsheet. Unpack it, or save it as CSV."),
    (re.compile(rb"\xd0\xcf\x11\xe0"), "is an Office document. Save it as CSV or plain text."),
    (re.compile(rb"(?s).{257}ustar(\x00|  \x00)"), "is a tar archive. Unpack it and give the folder."),
    (re.compile(rb"%PDF-\d"), "is a PDF. Extract its text first."),
    (re.compile(rb"PAR1\x15"), "holds Parquet. Name it .parquet or set format: parquet, and leave it uncompressed."),
)


@contextmanager
def open_bytes(file: InputFile, until: int | None = None) -> Iterator[BinaryIO]:
    """The one place where an input is opened. Failures while it is open are reported under its name.

    `until` says that it will be read straight on to that offset.
    """
    try:
        with file.open(until) as raw:
            if file.size < 1024 and re.match(_LFS_POINTER, raw.read(64)):
                raise TokenloomError(f"{file.name}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
            raw.seek(0)
            yield raw
    except EOFError:
        raise TokenloomError(f"{file.name}: the archive is truncated. Download or copy it again.") from None
    except CorruptArchive as error:
        raise TokenloomError(f"{file.name}: the archive is damaged ({error}). Download or copy it again.") from None
    except OSError as error:
        raise TokenloomError(
            f"{file.name}: cannot be read ({error.strerror or error}). Check that it is there and may be read."
        ) from None


class TextStream:
    """Reads a portion of a file as UTF-8 without a byte-order mark.

    `head` is its start, by which formats are told. `verbatim` says that the bytes on disk need no conversion, so
    that the file can be entered anywhere. Only such files have several portions.
    """

    def __init__(self, raw: BinaryIO, file: InputFile, options: ReadOptions, portion: Portion) -> None:
        self.file = file
        self.portion = portion
        self.whole = portion.start == 0 and portion.stop >= file.size
        self.verbatim = True
        self._raw = raw
        self._reported = portion.start
        self._held = memoryview(b"")
        self._pieces = self._stored()
        if portion.start == 0:
            self._convert(options)
        self.head = self._peek()

    def read(self, count: int) -> bytes:
        """Exactly `count` bytes, or fewer at the end."""
        return b"".join(self.parts(count))

    def parts(self, count: int) -> Iterator[memoryview]:
        """What `read` would give, without a copy."""
        while count > len(self._held):
            count -= len(self._held)
            yield self._held
            piece = next(self._pieces, None)
            self._held = memoryview(piece or b"")
            if piece is None:
                return
        part = self._held[:count]
        self._held = self._held[count:]
        yield part

    def pieces(self) -> Iterator[bytes]:
        return iter(lambda: self.read(PIECE_BYTES), b"")

    def advance(self, last: bool) -> int:
        """The bytes on disk that were read since the last call. With `last`, all that is left of the portion."""
        before = self._reported
        position = self._raw.tell() - (len(self._held) if self.verbatim else 0)
        self._reported = self.portion.stop if last else max(before, min(position, self.portion.stop))
        return self._reported - before

    def _stored(self) -> Iterator[bytes]:
        """The portion's bytes as they are on disk. The first read is small, in case only the head is wanted."""
        position = self._raw.seek(self.portion.start)
        count = HEAD_BYTES
        while piece := self._raw.read(min(count, self.portion.stop - position)):
            position += len(piece)
            count = PIECE_BYTES
            yield piece

    def _convert(self, options: ReadOptions) -> None:
        """Puts in front of the stored bytes each conversion that the head calls for."""
        head = self._peek()
        # 1. Decompress, and refuse what is not text.
        if decompress := decompressor(head, named_type(self.file.name)[1]):
            self._raw.seek(0)
            head = self._switch(decompress(self._raw))
        for signature, message in _OTHER_CONTENT:
            if signature.match(head):
                raise TokenloomError(f"{self.file.name}: {message}")
        # 2. Recode to UTF-8.
        encoding = detect_encoding(head, options.encoding)
        if encoding != "utf-8":
            head = self._switch(to_utf8(self._rest(), encoding, self.file.name))
        # 3. Turn lone carriage returns into newlines, and skip a byte-order mark.
        if self.whole and _ends_lines_with_cr(head):
            head = self._switch(unix_newlines(self._rest(), lone_returns=True))
        if head.startswith(codecs.BOM_UTF8):
            self.read(len(codecs.BOM_UTF8))

    def _peek(self) -> bytes:
        """The next HEAD_BYTES, which stay unread."""
        head = self.read(HEAD_BYTES)
        self._held = memoryview(head + self._held)
        return head

    def _rest(self) -> Iterator[bytes]:
        return itertools.chain([bytes(self._held)], self._pieces)

    def _switch(self, pieces: Iterator[bytes]) -> bytes:
        """Reads from this converted stream from now on, and returns its head."""
        self._pieces = pieces
        self._held = memoryview(b"")
        self.verbatim = False
        return self._peek()


def _ends_lines_with_cr(head: bytes) -> bool:
    """Whether lines end in a lone CR, as from Excel for Mac, which still writes LF inside values."""
    first = head.find(b"\r")
    return first >= 0 and head.find(b"\n", 0, first + 2) < 0 and head.count(b"\r") > head.count(b"\n")


@contextmanager
def open_stream(file: InputFile, options: ReadOptions, portion: Portion | None = None) -> Iterator[TextStream]:
    with open_bytes(file, portion.stop if portion else file.size) as raw:
        yield TextStream(raw, file, options, portion or Portion(0, file.size))
