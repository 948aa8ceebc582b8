"""Names for array types, and the index arithmetic on ragged arrays that several stages share."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]


def bounds(counts: Array | list[int]) -> Ints:
    """Where runs of these lengths start, and where the last one ends: [2, 3] gives [0, 2, 5]."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=result[1:])
    return result


def expand(counts: Array) -> tuple[Ints, Ints]:
    """For each item of runs of these lengths, its run and its place in it: [2, 1] gives [0, 0, 1], [0, 1, 0]."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - bounds(counts)[run]


def groups(labels: Array) -> Iterator[tuple[int, Ints | slice]]:
    """Groups indexes by label: each distinct label in rising order, with the indexes that have it, also rising."""
    if not len(labels):
        return
    low = int(labels.min())
    high = int(labels.max())
    if low == high:
        yield low, slice(None)
        return
    # numpy sorts 16-bit keys by radix, several times as fast as wider ones.
    order = np.argsort((labels - low).astype(np.uint16) if high - low < 1 << 16 else labels, kind="stable")
    ranked = labels[order]
    cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(order)]
    for start, stop in itertools.pairwise(cuts):
        yield int(ranked[start]), order[start:stop]


def slices(count: int, size: int = 1 << 16) -> Iterator[Ints]:
    """The numbers below `count`, at most `size` at a time."""
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


def scramble(values: Array) -> Array:
    """Mixes the bits of each uint64, one to one. It is SplitMix64's finalizer."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
