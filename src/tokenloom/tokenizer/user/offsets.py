"""Finds the characters of each token from `decode` alone, by matching decoded tokens against the text."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Ints, bounds

# Tokens that cut characters are decoded together, up to this many.
_MOST_TOGETHER = 64


def find_offsets(
    text: str, ids: list[int], piece: Callable[[int], str], decode: Callable[[list[int]], str]
) -> Ints | None:
    """The (start, stop) of each token. None unless the tokens spell the text, apart from white space between them.

    `piece` decodes one id.
    """
    pieces = list(map(piece, ids))
    if all(pieces) and "".join(pieces) == text:
        edges = bounds(list(map(len, pieces)))
        return np.column_stack([edges[:-1], edges[1:]])
    offsets = np.empty((len(ids), 2), np.int64)
    first = 0
    place = 0
    while first < len(ids):
        # The fewest tokens that spell what comes next all cover those characters.
        for stop in range(first + 1, min(first + _MOST_TOGETHER, len(ids)) + 1):
            spelled = pieces[first] if stop == first + 1 else decode(ids[first:stop])
            if (start := _next_match(text, place, spelled)) is not None:
                break
        else:
            return None
        place = start + len(spelled)
        offsets[first:stop] = start, place
        first = stop
    return None if text[place:].strip() else offsets


def _next_match(text: str, place: int, spelled: str) -> int | None:
    """Where `spelled` starts, if only white space lies between `place` and there."""
    while spelled and not text.startswith(spelled, place):
        if not text[place : place + 1].isspace():
            return None
        place += 1
    return place if spelled else None
