"""Keyed permutations and draws. Each is a pure function of a key, a pass and an index."""

from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
# A Feistel network on so few bits is measurably uneven.
_SMALL = 64
_AT_ONCE = 256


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
def _feistel(values: Ints, bits: Ints, keys: Array, inverse: bool) -> None:
    """In place. A round goes over all values before the next, so that the processor can overlap them."""
    for turn in range(_ROUNDS):
        step = _ROUNDS - 1 - turn if inverse else turn
        for i in range(len(values)):
            low_bits = bits[i] >> 1
            low_mask = (1 << low_bits) - 1
            if step & 1:
                values[i] ^= np.int64(_mix(keys[i], (values[i] >> low_bits) * 8 + step)) & low_mask
            else:
                high = np.int64(_mix(keys[i], (values[i] & low_mask) * 8 + step)) << low_bits
                values[i] ^= high & ((1 << bits[i]) - 1)


@kernel
def _permute(indexes: Ints, sizes: Ints, key: np.uint64, passes: Ints, inverse: bool) -> Ints:
    result, keys = np.empty(len(indexes), np.int64), np.empty(_AT_ONCE, np.uint64)
    places, values, bits = np.empty(_AT_ONCE, np.int64), np.empty(_AT_ONCE, np.int64), np.empty(_AT_ONCE, np.int64)
    taken = walking = known = width = 0
    while walking or taken < len(indexes):
        while walking < _AT_ONCE and taken < len(indexes):
            size, subkey = sizes[taken if len(sizes) > 1 else 0], _mix(key, passes[taken])
            if size <= _SMALL:
                result[taken] = _fisher_yates(indexes[taken], size, subkey, inverse)
            else:
                if size != known:
                    known, width = size, 7
                    while (size - 1) >> width:
                        width += 1
                places[walking], values[walking], bits[walking], keys[walking] = taken, indexes[taken], width, subkey
                walking += 1
            taken += 1
        _feistel(values[:walking], bits, keys, inverse)
        count, walking = walking, 0
        for i in range(count):  # each walks its cycle until it is back under its size
            place = places[i]
            result[place] = value = values[i]
            places[walking], values[walking], bits[walking], keys[walking] = place, value, bits[i], keys[i]
            walking += value >= sizes[place if len(sizes) > 1 else 0]
    return result


@kernel
def _draw(indexes: Ints, key: np.uint64, passes: Ints) -> Ints:
    result = np.empty(len(indexes), np.int64)
    for i in range(len(indexes)):
        result[i] = _mix(_mix(key, passes[i]), indexes[i]) >> np.uint64(1)
    return result


@kernel
def _turn(offsets: Ints, size: int, key: np.uint64, passes: Ints) -> Ints:
    result, by = np.empty(len(offsets), np.int64), 0
    for i in range(len(offsets)):
        if not i or passes[i] != passes[i - 1]:
            by = _draw(np.zeros(1, np.int64), key, passes[i : i + 1])[0] % size
        result[i] = offsets[i] + by - (size if offsets[i] + by >= size else 0)
    return result


def permute(indexes: Ints, size: int | Ints, key: int, passes: Ints, inverse: bool = False) -> Ints:
    """Where each index goes in its pass's permutation of range(size). `size` may differ from index to index."""
    return _permute(indexes, np.array(size, np.int64, ndmin=1), np.uint64(key), passes, inverse)


def draw(indexes: Ints, key: int, passes: Ints) -> Ints:
    """A number below 2**63 for each index, new in each pass."""
    return _draw(indexes, np.uint64(key), passes)


def turn(offsets: Ints, size: int, key: int, passes: Ints) -> Ints:
    """Offsets on a ring of this size, each moved on by its pass's first draw."""
    return _turn(offsets, size, np.uint64(key), passes)


def last_hit(probability: float) -> int:
    """A draw is at most this with that probability, which is read as an exact decimal."""
    return int(Fraction(str(probability)) * (1 << 63)) - 1
