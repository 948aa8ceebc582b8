"""Keyed permutations and draws. Each is a pure function of a key, a pass and an index."""

from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import early_kernel, inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
# A Feistel network on so few bits is measurably uneven.
_SMALL = 64
_AT_ONCE = 256  # indexes that go through the Feistel network together


@kernel
def _mix(state: np.uint64, value: int) -> np.uint64:
    """Output number `value` of SplitMix64 seeded with `state`."""
    z = state + _GOLDEN * np.uint64(value + 1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@inlined
def draw_one(seed: int, number: int) -> int:
    """For kernels: draw `number` of a seed, below 2**63."""
    return np.int64(_mix(np.uint64(seed), number) >> np.uint64(1))  # type: ignore[return-value]


@inlined
def draw_below(seed: int, number: int, size: int) -> int:
    """For kernels: draw `number` of a seed, below a size of at most 2**31."""
    return (draw_one(seed, number) >> 31) * size >> 32


@kernel
def _fisher_yates(index: int, size: int, key: np.uint64, inverse: bool) -> int:
    """Where a Fisher-Yates shuffle puts one index. It follows that through the swaps, so it needs no array."""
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
    """Permutes each value in place among the numbers of `bits` bits, with a Feistel network.

    A round goes over all values before the next, so that the processor can overlap them.
    """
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


@early_kernel
def _permute(indexes: Ints, sizes: Ints, key: np.uint64, passes: Ints, inverse: bool) -> Ints:
    """Permutes each index by cycle walking: the network is applied until the value is below its size.

    `sizes` has one size for all, or one for each. Up to _AT_ONCE indexes are `walking` at a time.
    """
    result = np.empty(len(indexes), np.int64)
    keys = np.empty(_AT_ONCE, np.uint64)
    places = np.empty(_AT_ONCE, np.int64)
    values = np.empty(_AT_ONCE, np.int64)
    bits = np.empty(_AT_ONCE, np.int64)
    taken = 0
    walking = 0
    known = 0  # the size for which `width` was last worked out
    width = 0
    while walking or taken < len(indexes):
        # 1. Top up the walking indexes. Those of a small size are done at once.
        while walking < _AT_ONCE and taken < len(indexes):
            size = sizes[taken if len(sizes) > 1 else 0]
            subkey = _mix(key, passes[taken])
            if size <= _SMALL:
                result[taken] = _fisher_yates(indexes[taken], size, subkey, inverse)
            else:
                if size != known:
                    known = size
                    width = 7
                    while (size - 1) >> width:
                        width += 1
                places[walking] = taken
                values[walking] = indexes[taken]
                bits[walking] = width
                keys[walking] = subkey
                walking += 1
            taken += 1
        # 2. Take one step with each.
        _feistel(values[:walking], bits, keys, inverse)
        # 3. Keep those that are still too large. Each is copied and then counted or not, which needs no branch.
        count = walking
        walking = 0
        for i in range(count):
            place = places[i]
            result[place] = value = values[i]
            places[walking] = place
            values[walking] = value
            bits[walking] = bits[i]
            keys[walking] = keys[i]
            walking += value >= sizes[place if len(sizes) > 1 else 0]
    return result


@kernel
def _draw(indexes: Ints, key: np.uint64, passes: Ints) -> Ints:
    result = np.empty(len(indexes), np.int64)
    for i in range(len(indexes)):
        result[i] = _mix(_mix(key, passes[i]), indexes[i]) >> np.uint64(1)
    return result


@early_kernel
def _turn(offsets: Ints, size: int, key: np.uint64, passes: Ints) -> Ints:
    result = np.empty(len(offsets), np.int64)
    by = 0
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
    """Rotates offsets on a ring of this size, each by its pass's first draw."""
    return _turn(offsets, size, np.uint64(key), passes)


def draw_threshold(probability: float) -> int:
    """The threshold that a draw is at or below with this probability, which is read as an exact decimal."""
    return int(Fraction(str(probability)) * (1 << 63)) - 1
