"""Decompression in bounded memory, chosen by a file's first bytes.

Each format's module is imported when it is needed: a Python may be built without some of them.
"""

import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

# Each call into a decompressor gives up the GIL and may wait milliseconds to get it back, so calls are large.
_INPUT_BYTES = 256 << 10
_OUTPUT_BYTES = 1 << 20


class CorruptArchive(Exception):
    """The compressed data is corrupt. Data that merely stops short raises EOFError."""


def _gzip(raw: BinaryIO) -> Iterator[bytes]:
    try:
        with gzip.open(raw) as reader:
            yield from iter(lambda: reader.read(_OUTPUT_BYTES), b"")
    except (gzip.BadGzipFile, zlib.error) as error:
        raise CorruptArchive(error) from None


def _read_streams(raw: BinaryIO, new_decompressor: Callable[[], Any], corruption: type[Exception]) -> Iterator[bytes]:
    """Every stream of a file, between which there may be zero bytes.

    `bz2.open` and `lzma.open` will not do: they take padding, or a later stream that starts badly, for the end.
    """
    # 1. Skip the zero bytes before a stream.
    # 2. Feed a new decompressor until its stream ends. Input that ends first is truncated.
    # 3. Start again with what it did not use.
    data = b""
    while data or (data := raw.read(_INPUT_BYTES)):
        if not (data := data.lstrip(b"\0")):
            continue
        stream = new_decompressor()
        while not stream.eof:
            if stream.needs_input and not (data or (data := raw.read(_INPUT_BYTES))):
                raise EOFError
            try:
                output = stream.decompress(data, _OUTPUT_BYTES)
            except corruption as error:
                raise CorruptArchive(error) from None
            data = b""
            yield output
        data = stream.unused_data


def _bzip2(raw: BinaryIO) -> Iterator[bytes]:
    import bz2

    return _read_streams(raw, bz2.BZ2Decompressor, OSError)


def _xz(raw: BinaryIO) -> Iterator[bytes]:
    import lzma

    return _read_streams(raw, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError)


def _zstd(raw: BinaryIO) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    long_windows: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
    try:
        with zstd.open(raw, options=long_windows) as reader:
            yield from iter(lambda: reader.read(_OUTPUT_BYTES), b"")
    except zstd.ZstdError as error:
        raise CorruptArchive(error) from None


@dataclass(frozen=True)
class _Compression:
    """One compression format: how its files start, and the function that reads them."""

    magic: bytes
    """The usual first bytes."""
    signature: bytes
    """A pattern for all the ways in which a file may start, and no text does."""
    read: Callable[[BinaryIO], Iterator[bytes]]


_COMPRESSIONS = {
    "gzip": _Compression(b"\x1f\x8b\x08", rb"\x1f\x8b", _gzip),
    "zstd": _Compression(b"\x28\xb5\x2f\xfd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
    "bzip2": _Compression(b"BZh", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", _bzip2),
    "xz": _Compression(b"\xfd7zXZ\0", rb"\xfd7zXZ\0", _xz),
}
_SIGNATURES = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), each.signature) for name, each in _COMPRESSIONS.items())
)


def decompressor(head: bytes, named: str | None) -> Callable[[BinaryIO], Iterator[bytes]] | None:
    """The function that decompresses a file that starts with `head`, or None if it is not compressed.

    `named` is the compression that its name gives. Such a file may hold plain text, as after a browser's download. It
    is damaged if it is empty, starts with only zeros, or has the format's magic bytes cut short or with one wrong.
    """
    if found := _SIGNATURES.match(head):
        return _COMPRESSIONS[str(found.lastgroup)].read
    if named is None:
        return None
    magic = _COMPRESSIONS[named].magic
    if magic.startswith(head) or not head.strip(b"\0"):
        raise EOFError
    if sum(ours == theirs for ours, theirs in zip(magic, head, strict=False)) >= len(magic) - 1:
        raise CorruptArchive(f"it does not start as {named} does")
    return None
