"""Text in any encoding to UTF-8, and what to do about text that is not well formed."""

import codecs
import itertools
from collections.abc import Iterator
from typing import Any

from tokenloom.errors import TokenloomError

_MARKS = (  # UTF-32's first, because one of them starts with one of UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def detect_encoding(head: bytes, given: str | None) -> str:
    """A byte-order mark decides, then the user, then the zero bytes that give away UTF-16. Otherwise it is UTF-8."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if given not in (None, "utf-16"):
        return "utf-8" if given == "utf-8-sig" else str(given)
    even, odd = head[:512:2].count(0), head[1:512:2].count(0)
    if given or max(even, odd) > 4 * min(even, odd) + len(head[:512]) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def to_utf8(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for chunk, final in itertools.chain(((chunk, False) for chunk in chunks), [(b"", True)]):
            yield decoder.decode(chunk, final).encode()
    except UnicodeError as error:
        raise TokenloomError(
            f"{name}: is not valid {encoding} ({getattr(error, 'reason', error)}). "
            "Set encoding to the one that it was saved in, or save it as UTF-8."
        ) from None


def unix_newlines(chunks: Iterator[bytes], lone_returns: bool = False) -> Iterator[bytes]:
    """CRLF as LF, also where a chunk ends between the two; with `lone_returns`, any other CR too."""
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        chunk, held = (chunk[:-1], b"\r") if chunk.endswith(b"\r") else (chunk, b"")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
        yield chunk.replace(b"\r", b"\n") if lone_returns else chunk
    yield b"\n" if held and lone_returns else held


def not_utf8(byte: int) -> str:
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
