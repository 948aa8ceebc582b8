"""Kernels that divide UTF-8 into words, number the distinct ones, and put their ids end to end."""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import int64s, kernel

SPARE_BYTES = 8
"""Words are read eight bytes at a time, so an array of them needs this many after the last."""
_MIX = 0x2545F4914F6CDD1D


@kernel
def find_words(data: Array, offsets: Ints, cuts: Array, skips: Array, spans: Ints) -> Ints:
    """Writes the start and stop of each word, by the tables of `WordRules`. Returns where each text's words start."""
    firsts = np.empty(len(offsets), np.int64)
    firsts[0] = count = 0
    for text in range(len(offsets) - 1):
        place = offsets[text]
        end = offsets[text + 1]
        while place < end:
            start = place
            place += 1
            if skips[data[np.uint64(start)], data[np.uint64(place)]]:
                continue
            while place < end and not cuts[data[np.uint64(place - 1)], data[np.uint64(place)]]:
                place += 1
            spans[count, 0] = start
            spans[count, 1] = place
            count += 1
        firsts[text + 1] = count
    return firsts


@kernel
def _eight_bytes(address: int, size: int) -> int:
    """The bytes at this address, of which all after the first `size` are replaced by one that UTF-8 never has."""
    padding = -1 << 8 * size if size < 8 else 0
    return int(int64s(address)[0] | padding)


@kernel
def _same(left: int, right: int, size: int) -> bool:
    """Whether two addresses hold the same `size` bytes."""
    place = 0
    while place < size and _eight_bytes(left + place, size - place) == _eight_bytes(right + place, size - place):
        place += 8
    return place >= size


@kernel
def number_words(
    data: Array, spans: Ints, slots: Array, letters: Array, edges: Ints, held: Ints, add: bool, numbers: Ints
) -> None:
    """Writes each word's number in a table of `held[0]` words.

    Word n of the table is `letters[edges[n]:edges[n + 1]]`, and its slot holds n + 1. A word that is not there is
    appended if `add`, for which the caller has made room, and else gets -1.
    """
    source = np.int64(data.ctypes.data)
    stored = np.int64(letters.ctypes.data)
    mask = len(slots) - 1
    count = held[0]
    for word in range(len(spans)):
        start = spans[word, 0]
        size = spans[word, 1] - start
        # 1. Hash the word.
        mixed = 0
        for place in range(0, size, 8):
            mixed = (mixed ^ _eight_bytes(source + start + place, size - place)) * _MIX
            mixed ^= mixed >> 32
        # 2. Go from its slot to the first that holds it or is free.
        slot = (mixed * _MIX >> 32) & mask
        number = slots[slot] - 1
        while number >= 0:
            if edges[number + 1] - edges[number] == size and _same(source + start, stored + edges[number], size):
                break
            slot = (slot + 1) & mask
            number = slots[slot] - 1
        # 3. Append it if it is new.
        if number < 0 and add:
            number = count
            count += 1
            slots[slot] = count
            edges[count] = edges[number] + size
            for place in range(size):
                letters[edges[number] + place] = data[start + place]
        numbers[word] = number
    held[0] = count


@kernel
def take_rows(values: Array, edges: Ints, rows: Ints, offsets: Ints) -> Array:
    """These rows end to end, where row n is `values[edges[n]:edges[n + 1]]`. Writes their edges to `offsets`."""
    offsets[0] = 0
    for place in range(len(rows)):
        offsets[place + 1] = offsets[place] + edges[rows[place] + 1] - edges[rows[place]]
    taken = np.empty(offsets[len(rows)], values.dtype)
    count = 0
    for row in rows:
        for place in range(edges[row], edges[row + 1]):
            taken[np.uint64(count)] = values[np.uint64(place)]
            count += 1
    return taken
