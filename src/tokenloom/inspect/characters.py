"""Places tokens in their decoded text, where a character may be spread over several of them."""

from collections.abc import Callable
from typing import Any

from tokenloom.arrays import Array

BROKEN = "\ufffd"
MOST_TOKENS = 4
"""In one character, which has at most four bytes."""


def count_characters(decode: Callable[[Any], str], ids: list[int] | Array, whole: str, stop: int) -> int:
    """How many of `whole` end within ids[:stop]. Some decoders spoil a run of bytes whose last character is cut."""
    best = 0
    for end in range(stop, max(0, stop - MOST_TOKENS), -1):
        text = decode(ids[:end])
        best = max(best, _shared_length(text, whole))
        if not text.endswith(BROKEN):
            break
    return best


def _shared_length(start: str, whole: str) -> int:
    if whole.startswith(start):
        return len(start)
    return next((at for at, (one, other) in enumerate(zip(start, whole, strict=False)) if one != other), len(whole))
