"""Tokenizes many short texts as a few long ones, since an engine's cost for each text can exceed that for its bytes.

It needs a tokenizer's `separator`, which leaves the ids on both sides of it as they would be alone.
"""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.read.columns import Column
from tokenloom.tokenizer import Tokenizer

_FEW_TEXTS = 256
_SHORT_BYTES = 512
_AT_ONCE = 128  # one risky text sends all that are joined with it to the slow engine


def join_short(column: Column, tokenizer: Tokenizer) -> list[str] | None:
    """Long texts in which the separator follows each of the column's. None where that is no gain, or not possible."""
    count = len(column.utf8)
    if tokenizer.separator is None or count < _FEW_TEXTS or column.sizes.mean() > _SHORT_BYTES:
        return None
    separator = tokenizer.separator.encode()
    return [separator.join([*column.utf8[at : at + _AT_ONCE], b""]).decode() for at in range(0, count, _AT_ONCE)]


def encode_joined(joined: list[str], count: int, tokenizer: Tokenizer) -> tuple[Array, Ints] | None:
    """What `encode_batch` gives for the `count` texts that were joined. None if one of them holds the separator."""
    assert tokenizer.separator is not None
    ids, offsets = tokenizer.encode_batch([tokenizer.separator, *joined])
    if offsets[1] != 2:
        return None
    first, second = ids[:2]
    ends = np.flatnonzero(ids == second)
    ends = ends[ids[ends - 1] == first]
    if len(ends) != count + 1:
        return None
    is_text = np.ones(len(ids), bool)
    is_text[ends] = is_text[ends - 1] = False
    return ids[is_text], ends - 2 * np.arange(count + 1) - 1
