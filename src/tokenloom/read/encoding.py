"""Converts text to UTF-8, and handles text that is not well formed."""

import codecs
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tokenloom.errors import TokenloomError


def detect_encoding(head: bytes, given: str | None) -> str:
    """The codec of a file that starts with `head`. A byte-order mark overrides the `encoding` key, which is `given`."""
    # This suits any text: it looks only at the mark, or else at zeros among the first four bytes.
    found: str = json.detect_encoding(head)
    has_mark = found in ("utf-8-sig", "utf-16", "utf-32")
    # "utf-16" leaves the byte order open, and `found` settles it.
    if given and not has_mark and not found.startswith(f"{given}-"):
        found = given
    return "utf-8" if found == "utf-8-sig" else found


def to_utf8(pieces: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    """Recodes the pieces of the file `name`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for piece, final in itertools.chain(((piece, False) for piece in pieces), [(b"", True)]):
            yield decoder.decode(piece, final).encode()
    except UnicodeError as error:
        raise TokenloomError(
            f"{name}: is not valid {encoding} ({getattr(error, 'reason', error)}). "
            "Set encoding to the one that it was saved in, or save it as UTF-8."
        ) from None


def unix_newlines(pieces: Iterator[bytes], lone_returns: bool = False) -> Iterator[bytes]:
    """CRLF as LF, also where a piece ends between the two; with `lone_returns`, any other CR too."""
    held = b""
    for piece in pieces:
        piece = held + piece
        held = b"\r" if piece.endswith(b"\r") else b""
        piece = piece.removesuffix(held)
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n")
        yield piece.replace(b"\r", b"\n") if lone_returns else piece
    yield b"\n" if held and lone_returns else held


def not_utf8(byte: int) -> str:
    """The cause and the remedy, for a message about this byte."""
    return f"not valid UTF-8 (byte 0x{byte:02x}). Set encoding, such as encoding: cp1252, or save the file as UTF-8."


def escaped_byte(text: str) -> int | None:
    """The first byte that was not UTF-8, in text decoded with surrogateescape."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return ord(text[error.start]) & 0xFF
    return None


def without_surrogates(value: Any) -> Any:
    """The value with U+FFFD for each half of a surrogate pair that lacks its other half. No tokenizer takes those."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_surrogates(item) for item in value]
    return value
