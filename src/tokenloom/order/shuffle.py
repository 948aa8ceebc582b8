"""Keyed permutations and draws. Each is a pure function of a key, a pass and an index."""

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.compiled import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
# A Feistel network on so few bits is measurably uneven.
_SMALL = 64


@kernel
def _mix(state: np.uint64, value: int) -> np.uint64:
    """Output number `value` of SplitMix64 seeded with `state`."""
    z = state + _GOLDEN * np.uint64(value + 1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def _fisher_yates(index: int, size: int, key: np.uint64, inverse: bool) -> int:
    """Follows one item through the swaps, so it needs no array."""
    for turn in range(1, size):
        last = turn if inverse else size - turn
        other = int(((_mix(key, last) >> np.uint64(32)) * np.uint64(last + 1)) >> np.uint64(32))
        if index == last:
            index = np.int64(other)  # type: ignore[assignment]
        elif index == other:
            index = last
    return index


@kernel
def _feistel(index: int, bits: int, key: np.uint64, inverse: bool) -> int:
    low_bits = bits >> 1
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    low, high = index & low_mask, index >> low_bits
    for turn in range(_ROUNDS):
        step = _ROUNDS - 1 - turn if inverse else turn
        if step & 1:
            low ^= np.int64(_mix(key, high * 8 + step)) & low_mask  # type: ignore[assignment]
        else:
            high ^= np.int64(_mix(key, low * 8 + step)) & high_mask  # type: ignore[assignment]
    return (high << low_bits) | low


@kernel
def _permute(indexes: Ints, sizes: Ints, key: np.uint64, passes: Ints, inverse: bool) -> Ints:
    """Each index walks its cycle until it is back under its size. They take turns, so the processor overlaps them."""
    result, walking, count = indexes.astype(np.int64), np.arange(len(indexes)), len(indexes)
    known = bits = 0
    while count:
        left = 0
        for i in walking[:count]:
            size, subkey = sizes[i if len(sizes) > 1 else 0], _mix(key, passes[i])
            if size <= _SMALL:
                result[i] = _fisher_yates(result[i], size, subkey, inverse)
                continue
            if size != known:
                known, bits = size, 7
                while (size - 1) >> bits:
                    bits += 1
            result[i], walking[left] = _feistel(result[i], bits, subkey, inverse), i
            left += result[i] >= size
        count = left
    return result


@kernel
def _draw(indexes: Ints, key: np.uint64, passes: Ints) -> Ints:
    result = np.empty(len(indexes), np.int64)
    for i in range(len(indexes)):
        result[i] = _mix(_mix(key, passes[i]), indexes[i]) >> np.uint64(1)
    return result


def permute(indexes: Ints, size: int | Ints, key: int, passes: Ints, inverse: bool = False) -> Ints:
    """Where each index goes in its pass's permutation of range(size). `size` may differ from index to index."""
    return _permute(indexes, np.array(size, np.int64, ndmin=1), np.uint64(key), passes, inverse)


def draw(indexes: Ints, key: int, passes: Ints) -> Ints:
    """A number below 2**63 for each index, new in each pass."""
    return _draw(indexes, np.uint64(key), passes)
