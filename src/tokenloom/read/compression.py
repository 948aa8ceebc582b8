"""Decompression in bounded memory, chosen by a file's first bytes."""

import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO, cast

# Each call into a decompressor gives up the GIL and may wait milliseconds to get it back, so calls are large.
_INPUT_BYTES = 256 << 10
_OUTPUT_BYTES = 1 << 20


class Damaged(Exception):
    """The compressed data is corrupt. Data that merely stops short raises EOFError."""


def _gzip(raw: BinaryIO) -> Iterator[bytes]:
    data = b""
    while data or (data := raw.read(_INPUT_BYTES)):
        if not (data := data.lstrip(b"\0")):  # padding between members
            continue
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            data = data or raw.read(_INPUT_BYTES)
            try:
                output = member.decompress(data, _OUTPUT_BYTES)
            except zlib.error as error:
                raise Damaged(error) from None
            if not (data or output or member.eof):
                raise EOFError
            yield output
            data = member.unconsumed_tail
        data = member.unused_data


def _zstd(raw: BinaryIO) -> Iterator[bytes]:
    import zstandard

    frames = _ZstdFrames(raw)
    reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(
        cast(BinaryIO, frames), read_size=_INPUT_BYTES, read_across_frames=True, closefd=False
    )
    try:
        while output := reader.read(_OUTPUT_BYTES):
            yield output
    except zstandard.ZstdError as error:
        raise Damaged(error) from None
    if not frames.complete:
        raise EOFError


class _ZstdFrames:
    """zstandard's reader takes a frame that stops short for a clean end, so follow the headers as they go by."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw, self._held = raw, b""
        self._walk = _zstd_headers()
        self._skip, self._width, self._starts_frame = next(self._walk)

    @property
    def complete(self) -> bool:
        return self._starts_frame and not self._skip and not self._held

    def read(self, size: int) -> bytes:
        read = self._raw.read(size)
        data, at = self._held + read, self._skip
        while (end := at + self._width) <= len(data):
            skip, self._width, self._starts_frame = self._walk.send(int.from_bytes(data[at:end], "little"))
            at = end + skip
        self._held, self._skip = data[at:], max(0, at - len(data))
        return read


def _zstd_headers() -> Generator[tuple[int, int, bool], int]:
    """Yields how many bytes to skip, the width of the number to send, and whether it starts a frame (RFC 8878)."""
    skip = 0
    while True:
        if (yield skip, 4, True) >> 4 == 0x184D2A5:  # a skippable frame
            skip = yield 0, 4, False
            continue
        flags = yield 0, 1, False
        single_segment = flags >> 5 & 1
        skip, last = 1 - single_segment + (0, 1, 2, 4)[flags & 3] + (single_segment, 2, 4, 8)[flags >> 6], 0
        while not last:
            header = yield skip, 3, False
            last, repeats_one_byte = header & 1, header >> 1 & 3 == 1
            skip = 1 if repeats_one_byte else header >> 3
        skip += 4 if flags & 4 else 0  # the checksum


def _bzip2(raw: BinaryIO) -> Iterator[bytes]:
    import bz2

    try:
        with bz2.open(raw) as reader:
            yield from iter(lambda: reader.read(_OUTPUT_BYTES), b"")
    except OSError as error:
        raise Damaged(error) from None


def _xz(raw: BinaryIO) -> Iterator[bytes]:
    import lzma

    try:
        with lzma.open(raw) as reader:
            yield from iter(lambda: reader.read(_OUTPUT_BYTES), b"")
    except lzma.LZMAError as error:
        raise Damaged(error) from None


_SIGNATURES = (
    (re.compile(rb"\x1f\x8b"), _gzip),
    (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _zstd),
    (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), _bzip2),
    (re.compile(rb"\xfd7zXZ\0"), _xz),
)


def decompressor(head: bytes) -> Callable[[BinaryIO], Iterator[bytes]] | None:
    """The function that decompresses a file that starts so, or None if it is not compressed."""
    return next((function for signature, function in _SIGNATURES if signature.match(head)), None)
