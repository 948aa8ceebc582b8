"""Tokenizes texts with the tokenizer's special tokens around them, truncated to a limit."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand
from tokenloom.errors import TokenloomError
from tokenloom.store.paged import IndexArray
from tokenloom.tokenizer import Tokenizer

_AT_ONCE = 4096


@dataclass(frozen=True)
class Wrap:
    """The ids around a text, such as CLS and SEP. Truncation keeps them."""

    before: Ints
    after: Ints

    def room(self, limit: int, name: str) -> int:
        """How many of a text's own tokens fit in `limit`. Raises if none does."""
        size = len(self.before) + len(self.after)
        if limit <= size:
            raise TokenloomError(f"max_length: {name} is {limit}, and the tokenizer adds {size} tokens. Raise it.")
        return limit - size

    def around(self, tokens: Array, starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
        """Each tokens[start:start + count] with the ids around it, end to end, and their lengths."""
        lengths = counts + len(self.before) + len(self.after)
        edges = bounds(lengths)
        ids = np.empty(edges[-1], np.int64)
        row, nth = expand(counts)
        ids[edges[row] + len(self.before) + nth] = tokens[starts[row] + nth]
        ids[edges[:-1, None] + np.arange(len(self.before))] = self.before
        ids[edges[1:, None] + np.arange(-len(self.after), 0)] = self.after
        return ids, lengths


def tokenize(texts: list[str], tokenizer: Tokenizer, wrap: Wrap, room: int, parse: bool) -> dict[str, Array]:
    """Builds a table's `ids`, `edges` and `cut`. Entry 0 is empty, and entry k + 1 has texts[k].

    `cut` is the number of texts that were too long, and of the tokens that they lost.
    """
    pieces = [np.zeros(0, np.int64)]
    lengths = [np.zeros(1, np.int64)]
    cut = np.zeros(2, np.int64)
    for start in range(0, len(texts), _AT_ONCE):
        tokens, offsets = tokenizer.encode_batch(texts[start : start + _AT_ONCE], parse)
        over = np.maximum(np.diff(offsets) - room, 0)
        cut += np.count_nonzero(over), over.sum()
        ids, sizes = wrap.around(tokens, offsets[:-1], np.diff(offsets) - over)
        pieces.append(ids)
        lengths.append(sizes)
    return {"ids": np.concatenate(pieces).astype(np.uint32), "edges": bounds(np.concatenate(lengths)), "cut": cut}


def padded(values: IndexArray, starts: Ints, lengths: Ints, width: int) -> tuple[Array, Array]:
    """values[start:start + length] for each, padded with zeros along a new axis, and the mask of the values."""
    mask = np.arange(width) < lengths[..., None]
    result = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    result[mask] = values[(starts[..., None] + np.arange(width))[mask]]
    return result, mask
