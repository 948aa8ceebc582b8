"""Padding and what goes with it: that of `align`, the pad id, the attention mask and the bounds of sequences."""

from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.batch.fill import COUNT, FIRST, INPUTS, PADDING, POSITION, POSITIONS, extend
from tokenloom.compiled import kernel


def aligned(pieces: Ints, align: int) -> tuple[Ints, Ints]:
    """Adds a piece of padding to each segment whose length is no multiple of `align`.

    Returns the new table, and the place in it of each piece, followed by its length.
    """
    ends_segment = np.roll(pieces[:, POSITION] == 0, -1)
    missing = np.where(ends_segment, -(pieces[:, POSITION] + pieces[:, COUNT]) % align, 0)
    return extend(pieces, missing, PADDING), bounds(1 + (missing > 0))


@kernel
def pad(result: Ints, pieces: Ints, edges: Ints, first: int, pad_id: int, masked: bool) -> None:
    """Writes the pad id over all padding. With `masked`, the attention mask takes the place of the positions.

    An empty row attends to its first position, since a softmax over nothing is not a number.
    """
    for row in range(result.shape[1]):
        done = 0
        for at in range(edges[first + row], edges[first + row + 1]):
            if pieces[at, FIRST] == PADDING:
                result[INPUTS, row, done : done + pieces[at, COUNT]] = pad_id
            done += pieces[at, COUNT]
        for i in range(done, result.shape[2]):
            result[INPUTS, row, i] = pad_id
        if masked:
            for i in range(result.shape[2]):
                result[POSITIONS, row, i] = i < max(done, 1)


@kernel
def _bounds(offsets: Array, pieces: Ints, edges: Ints, first: int, stop: int, width: int) -> tuple[int, int]:
    """Writes each sequence's start, then the total, to `offsets`. Returns their count and the longest length."""
    count = 0
    for row in range(stop - first):
        done = 0
        for at in range(edges[first + row], edges[first + row + 1]):
            if pieces[at, POSITION] == 0 and done < width:
                offsets[count] = row * width + done
                count += 1
            done += pieces[at, COUNT]
        if done < width:
            offsets[count] = row * width + done
            count += 1
    offsets[count] = (stop - first) * width
    longest = 0
    for i in range(count):
        longest = max(longest, offsets[i + 1] - offsets[i])
    return count, longest


def row_bounds(pieces: Ints, edges: Ints, first: int, stop: int, width: int) -> dict[str, Any]:
    """The variable-length attention keys for rows first:stop, end to end. A row's padding is one more sequence."""
    offsets = np.empty(edges[stop] - edges[first] + stop - first + 1, np.int32)
    count, longest = _bounds(offsets, pieces, edges, first, stop, width)
    return _keys(offsets[: count + 1], longest)


def flat_bounds(pieces: Ints, width: int) -> dict[str, Any]:
    """The variable-length attention keys for pieces that lie in one row of `width` positions."""
    starts = np.cumsum(pieces[:, COUNT]) - pieces[:, COUNT]
    edges = np.append(starts[pieces[:, POSITION] == 0] if len(pieces) else [0], width).astype(np.int32)
    return _keys(edges, int(np.diff(edges).max()))


def _keys(edges: Array, longest: int) -> dict[str, Any]:
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}
