"""Finds the rows and cells of a regular table with arrays, and declines any other.

A table is regular if each quote opens a cell, closes one, or is doubled inside one, as programs write them. A
delimiter or a newline is then part of a value exactly if an odd number of quotes comes before it.
"""

from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Ints

_QUOTE, _NEWLINE, _RETURN = b'"\n\r'
# Neither byte occurs in UTF-8.
_CELL_END = b"\xff"
_REMOVED = b"\xfe"


class Cells(NamedTuple):
    """The cells of all rows, in order."""

    values: list[bytes]
    widths: Ints
    """How many each row has."""
    lines: Ints
    """The line on which each row starts, from 0, and then the number of lines."""


def end_of_rows(buffer: bytearray, delimiter: str) -> int | None:
    """The offset after the last whole row, or None if the table is not regular."""
    codes = np.frombuffer(buffer, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    if not _are_regular(codes, quotes, ord(delimiter)):
        return None
    end = buffer.rfind(b"\n")
    while (before := int(quotes.searchsorted(end))) % 2:  # inside a value, so go on before its opening quote
        end = buffer.rfind(b"\n", 0, quotes[before - 1])
    return end + 1


def split_cells(data: bytes | bytearray, delimiter: str, quoted: bool) -> Cells | None:
    """The cells of whole rows, or None if the table is not regular. Without `quoted`, quotes are only text."""
    # 1. Find the quotes, and the delimiters and newlines outside them.
    # 2. In a copy, overwrite those with one byte that ends cells, and with another the quotes that are no text
    #    and the CR of each CRLF.
    # 3. Remove the second byte, and split at the first.
    if _CELL_END in data or _REMOVED in data:
        return None
    copy = bytearray(data)
    if not copy.endswith(b"\n"):
        copy += b"\n"
    codes = np.frombuffer(copy, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE) if quoted else np.zeros(0, np.int64)
    if len(quotes) % 2 or not _are_regular(codes, quotes, ord(delimiter)):
        return None
    newlines = np.flatnonzero(codes == _NEWLINE)
    codes[newlines[codes[newlines - 1] == _RETURN] - 1] = ord(_REMOVED)
    if b"\r" in copy and len(_outside(quotes, np.flatnonzero(codes == _RETURN))):
        return None
    row_ends = _outside(quotes, newlines)
    delimiters = _outside(quotes, np.flatnonzero(codes == ord(delimiter)))
    widths = np.diff(delimiters.searchsorted(row_ends), prepend=0) + 1
    lines = np.append(0, newlines.searchsorted(row_ends) + 1)

    closing = quotes[1::2]
    codes[closing[codes[closing + 1] != _QUOTE]] = ord(_REMOVED)
    codes[quotes[::2]] = ord(_REMOVED)
    codes[delimiters] = codes[row_ends] = ord(_CELL_END)
    return Cells(bytes(copy).replace(_REMOVED, b"").split(_CELL_END)[:-1], widths, lines)


def _outside(quotes: Ints, places: Ints) -> Ints:
    """Those of the places that an even number of quotes comes before."""
    return places[quotes.searchsorted(places) & 1 == 0]


def _are_regular(codes: Array, quotes: Ints, delimiter: int) -> bool:
    """A doubled quote counts as one that closes and one that opens. The bytes may end inside a row."""
    is_edge = np.zeros(256, bool)
    is_edge[[_QUOTE, _NEWLINE, delimiter]] = True
    # At either end of the bytes, `clip` gives the quote itself.
    before = codes.take(quotes[::2] - 1, mode="clip")
    after = codes.take(quotes[1::2] + 1, mode="clip")
    is_crlf = (after == _RETURN) & (codes.take(quotes[1::2] + 2, mode="clip") == _NEWLINE)
    return bool(is_edge[before].all() and (is_edge[after] | is_crlf).all())
