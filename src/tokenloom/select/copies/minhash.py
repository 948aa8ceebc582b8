"""Shingles, MinHash signatures and their bands. Every constant here decides which documents are kept."""

from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array, Ints, scramble
from tokenloom.compiled import inlined, kernel

WORDS = 5
"""In a shingle."""
SLOTS = 128
"""In a signature, of 32 bits each. With 16, pages that share boilerplate would meet in ever more buckets by chance."""
_WIDEST_BAND = 8
_MISSED = Fraction(1, 100)
"""The most that bands may miss of the pairs that lie exactly at the threshold."""

_BASE = np.uint64(0xD6E8FEB86659FD93)
_BASE_TO_WORDS = np.uint64(pow(int(_BASE), WORDS, 1 << 64))
_FACTORS = scramble(np.arange(1, SLOTS + 1, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
_EMPTY = np.uint64((1 << 64) - 1)
_VECTOR = 32


def band_width(threshold: Fraction) -> int:
    """The slots in a band. Wide bands propose few pairs in vain, and narrow ones miss few."""
    widths = range(1, _WIDEST_BAND + 1)
    return max((width for width in widths if (1 - threshold**width) ** (SLOTS // width) <= _MISSED), default=1)


def signatures(hashes: Array, edges: Ints) -> Array:
    """A row of SLOTS for each document, whose words are hashes[edges[d]:edges[d + 1]]. Zeros if it has no shingle."""
    found = np.zeros((len(edges) - 1, SLOTS), np.uint32)
    _sign(hashes, edges, found)
    return found


def shingle_sets(hashes: Array, edges: Ints) -> tuple[Array, Ints]:
    """The distinct shingles of each document, end to end, and their edges."""
    shingles = np.empty(len(hashes), np.uint64)
    own_edges = np.zeros(len(edges), np.int64)
    _list_sets(hashes, edges, shingles, own_edges)
    return shingles[: own_edges[-1]], own_edges


def band_keys(signed: Array, contents: Array, width: int) -> Array:
    """For each band, a key for each document. One with no shingle has keys that only its exact copies share."""
    keys = np.empty((SLOTS // width, len(signed)), np.uint64)
    _fold_bands(signed, contents, width, keys)
    return keys


@inlined
def _mix(value: np.uint64) -> np.uint64:
    """`arrays.scramble`, for one value."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def _roll(words: Array, shingles: Array) -> int:
    """Writes the shingles of at least WORDS words, and returns their number."""
    value = np.uint64(0)
    for at in range(WORDS):
        value = value * _BASE + words[at]
    shingles[0] = value
    for at in range(len(words) - WORDS):
        value = value * _BASE + (words[at + WORDS] - words[at] * _BASE_TO_WORDS)
        shingles[at + 1] = value
    return len(words) - WORDS + 1


@inlined
def _table_size(count: int) -> int:
    size = 16
    while size < 3 * count:
        size *= 2
    return size


@inlined
def _keep_distinct(shingles: Array, count: int, table: Array) -> int:
    """Moves the distinct ones among the first `count` to the front. `table` holds their places, from 1."""
    mask = _table_size(count) - 1
    table[: mask + 1] = 0
    distinct = 0
    for at in range(count):
        value = shingles[at]
        place = int(np.int64(value >> np.uint64(32))) & mask
        while table[place] and shingles[table[place] - 1] != value:
            place = (place + 1) & mask
        if not table[place]:
            shingles[distinct] = value
            distinct += 1
            table[place] = distinct
    return distinct


@inlined
def _longest(edges: Ints) -> int:
    longest = 0
    for document in range(len(edges) - 1):
        longest = max(longest, edges[document + 1] - edges[document])
    return longest


@inlined
def _smallest_product(values: Array, count: int, factor: np.uint32) -> np.uint32:
    smallest = np.uint32(0xFFFFFFFF)
    for at in range(count):
        smallest = min(smallest, np.uint32(values[at] * factor))
    return smallest


@kernel
def _sign(hashes: Array, edges: Ints, found: Array) -> None:
    values = np.empty(_longest(edges) + _VECTOR, np.uint32)
    slots = np.empty(SLOTS, np.uint64)
    for document in range(len(found)):
        words = hashes[edges[document] : edges[document + 1]]
        count = len(words) - WORDS + 1
        if count < 1:
            continue
        # 1. Hash each shingle once. The top bits choose a slot, which keeps its smallest.
        slots[:] = _EMPTY
        shingle = np.uint64(0)
        for at in range(WORDS - 1):
            shingle = shingle * _BASE + words[at]
        entering = words[WORDS - 1 :]
        leaving = np.uint64(0)
        for at in range(count):
            shingle = shingle * _BASE + (entering[at] - leaving)
            leaving = words[at] * _BASE_TO_WORDS
            value = ((shingle ^ (shingle >> np.uint64(32))) * _BASE) >> np.uint64(32)
            values[at] = value
            slot = value >> np.uint64(25)
            slots[slot] = min(slots[slot], value)
        # 2. A slot that got none takes a plain MinHash of them all. Long documents have few such slots, and short ones
        # few shingles. Repeating a value changes no minimum, and spares the vector loop its remainder.
        padded = -(-count // _VECTOR) * _VECTOR
        values[count:padded] = values[0]
        for at in range(SLOTS):
            if slots[at] == _EMPTY:
                slots[at] = _smallest_product(values, padded, _FACTORS[at])
            found[document, at] = slots[at]


@kernel
def _list_sets(hashes: Array, edges: Ints, shingles: Array, own_edges: Ints) -> None:
    table = np.empty(_table_size(_longest(edges)), np.uint32)
    for document in range(len(edges) - 1):
        words = hashes[edges[document] : edges[document + 1]]
        own = shingles[own_edges[document] :]
        count = _keep_distinct(own, _roll(words, own), table) if len(words) >= WORDS else 0
        own_edges[document + 1] = own_edges[document] + count


@kernel
def _fold_bands(signed: Array, contents: Array, width: int, keys: Array) -> None:
    for document in range(len(signed)):
        bits = 0
        for slot in range(SLOTS):
            bits |= signed[document, slot]
        for band in range(len(keys)):
            key = np.uint64(0) if bits else contents[document]
            for slot in range(band * width, (band + 1) * width):
                key = key * _BASE + np.uint64(signed[document, slot])
            keys[band, document] = _mix(key)
