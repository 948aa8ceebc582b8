"""Maps token offsets to character offsets in decoded text, where one character may span several tokens."""

from collections.abc import Callable
from typing import Any

from tokenloom.arrays import Array

BROKEN = "\ufffd"
MOST_TOKENS = 4
"""The most tokens that one character can span, since it has at most four bytes."""


def count_characters(decode: Callable[[Any], str], ids: list[int] | Array, whole: str, stop: int) -> int:
    """The number of characters of `whole`, the decoded text, that end within ids[:stop].

    Some decoders garble a whole run of bytes whose last character is cut, so slightly shorter prefixes are tried too.
    """
    best = 0
    for end in range(stop, max(0, stop - MOST_TOKENS), -1):
        text = decode(ids[:end])
        best = max(best, _shared_length(text, whole))
        if not text.endswith(BROKEN):
            break
    return best


def _shared_length(start: str, whole: str) -> int:
    """The length of the common prefix."""
    if whole.startswith(start):
        return len(start)
    return next((at for at, (one, other) in enumerate(zip(start, whole, strict=False)) if one != other), len(whole))
