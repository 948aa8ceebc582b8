"""Kernels for SentencePiece-style BPE over UTF-8. Inside them the space mark "▁" is spelled as a plain space."""

from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import int64s, kernel

# A row of the cache is 64 bytes: a word in three int64, padded with 0xFF, then a count and the ids as uint32.
KEY_BYTES = 24
CACHE_ROWS = 1 << 17
_COUNT = 6
_MOST_CACHED = 9
_NO_MERGE = (1 << 31) - 1
_MIX = 0x2545F4914F6CDD1D
_SPACE = 32


@kernel
def _slot(ranks: Ints, pair: int) -> int:
    """The row that holds this pair of ids, or the free one where it belongs."""
    mask = len(ranks) - 1
    slot = (pair * _MIX >> 36) & mask
    while ranks[slot, 0] != pair and ranks[slot, 0] >= 0:
        slot = (slot + 1) & mask
    return slot


@kernel
def rank_pairs(pairs: Ints, rows: int) -> Ints:
    """A hash table of (left id << 32 | right id, rank). Of two equal pairs the later counts, as in the reference."""
    ranks = np.empty((rows, 2), np.int64)
    for slot in range(rows):
        ranks[slot, 0] = -1
        ranks[slot, 1] = _NO_MERGE
    for rank in range(len(pairs)):
        slot = _slot(ranks, pairs[rank])
        ranks[slot, 0] = pairs[rank]
        ranks[slot, 1] = rank
    return ranks


@kernel
def _initial_ids(text: Array, start: int, stop: int, characters: Array, fallback: Array, ids: Ints) -> int:
    """Writes the id of each character, or those of its bytes, and returns their number."""
    count = 0
    while start < stop:
        point: Any = np.int64(text[start])
        size = 1 + (point >= 0xC0) + (point >= 0xE0) + (point >= 0xF0)
        if size > 1:
            point &= 0x7F >> size
            for place in range(start + 1, start + size):
                point = point << 6 | text[place] & 0x3F
        if point < len(characters) and characters[point] >= 0:
            ids[count] = characters[point]
            count += 1
        else:
            for place in range(start, start + size):
                ids[count] = fallback[text[place]]
                count += 1
        start += size
    return count


@kernel
def _set_rank(tree: Ints, size: int, place: int, rank: int) -> None:
    """Sets the rank of the pair that starts at `place`. The tree's root is the lowest rank, leftmost first."""
    node = size + place
    tree[node] = rank << 32 | place
    while node > 1:
        tree[node >> 1] = min(tree[node], tree[node ^ 1])
        node >>= 1


@kernel
def _merge(ids: Ints, size: int, ranks: Ints, merged: Ints, before: Ints, after: Ints, tree: Ints) -> int:
    """Merges the first `size` ids in place, in O(n log n), and returns how many are left."""
    # 1. Link the ids in a list (`before`, `after`), and put the rank of each pair in a tournament tree.
    # 2. Merge the pair at the root, unlink its right half, and update the ranks on both sides, until none is left.
    # 3. Move the remaining ids to the front.
    for place in range(size):
        before[place] = place - 1
        after[place] = place + 1
        rank = ranks[_slot(ranks, ids[place] << 32 | ids[place + 1]), 1] if place + 1 < size else _NO_MERGE
        tree[size + place] = rank << 32 | place
    for node in range(size - 1, 0, -1):
        tree[node] = min(tree[2 * node], tree[2 * node + 1])
    while tree[1] >> 32 != _NO_MERGE:
        place = tree[1] & 0xFFFFFFFF
        ids[place] = merged[tree[1] >> 32]
        gone = after[place]
        left = before[place]
        right = after[gone]
        after[place] = right
        rank = _NO_MERGE
        if right < size:
            before[right] = place
            rank = ranks[_slot(ranks, ids[place] << 32 | ids[right]), 1]
        _set_rank(tree, size, gone, _NO_MERGE)
        _set_rank(tree, size, place, rank)
        if left >= 0:
            _set_rank(tree, size, left, ranks[_slot(ranks, ids[left] << 32 | ids[place]), 1])
    count = place = 0
    while place < size:
        ids[count] = ids[place]
        count += 1
        place = after[place]
    return count


@kernel
def _word_key(address: int, size: int) -> int:
    """The first `size` of the eight bytes at this address, padded with a byte that UTF-8 never has."""
    padding = -1 << 8 * max(size, 0) if size < 8 else 0
    return int(int64s(address)[0] | padding)


@kernel
def encode_words(
    text: Array, edges: Ints, tokens: Ints, model: tuple[Array, ...], cache: Ints, scratch: Ints, out: Array
) -> Ints:
    """Writes the ids of each stretch and then its added token, if any. Returns where each stretch's ids start.

    A word ends between two bytes that no token joins. `text` has KEY_BYTES to spare after the last stretch.
    """
    # For each word of each stretch:
    # 1. Find its end, and hash its first 24 bytes to a row of the cache.
    # 2. If the row holds this word, copy its ids.
    # 3. Else merge the word's characters, and put the result in the row if it fits.
    joins, characters, fallback, ranks, merged = model
    ids = scratch[0]
    before = scratch[1]
    after = scratch[2]
    tree = scratch[3:].ravel()
    cached = cache.view(np.uint32)
    address = np.int64(text.ctypes.data)
    starts = np.empty(len(edges), np.int64)
    starts[0] = count = 0
    for stretch in range(len(tokens)):
        stop = edges[stretch]
        end = edges[stretch + 1]
        while stop < end:
            start = stop
            stop += 1
            while stop < end and joins[text[np.uint64(stop - 1)], text[np.uint64(stop)]]:
                stop += 1
            size = stop - start
            at = address + start
            a = _word_key(at, size)
            b = _word_key(at + 8, size - 8)
            c = _word_key(at + 16, size - 16)
            row = (((a * _MIX >> 29 ^ a) + b * 31 + c) * _MIX >> 40) & (CACHE_ROWS - 1)
            if size < KEY_BYTES and cache[row, 0] == a and cache[row, 1] == b and cache[row, 2] == c:
                found: Any = np.int64(cached[row, _COUNT])
                for place in range(_MOST_CACHED):  # a fixed count is quicker, and `out` has room
                    out[np.uint64(count + place)] = cached[row, _COUNT + 1 + place]
            else:
                unmerged = _initial_ids(text, start, stop, characters, fallback, ids)
                found = _merge(ids, unmerged, ranks, merged, before, after, tree)
                for place in range(found):
                    out[count + place] = ids[place]
                if size < KEY_BYTES and found <= _MOST_CACHED:
                    cache[row, 0] = a
                    cache[row, 1] = b
                    cache[row, 2] = c
                    cached[row, _COUNT] = found
                    for place in range(found):
                        cached[row, _COUNT + 1 + place] = ids[place]
            count += found
        if tokens[stretch] >= 0:
            out[count] = tokens[stretch]
            count += 1
        starts[stretch + 1] = count
    return starts


@kernel
def find_added(data: Array, offsets: Ints, trie: Array, ends: Array, matchable: Array, found: Ints) -> int:
    """Writes the stretches between added tokens as (start, stop, the token after it or -1), and returns their number.

    Matches are leftmost and longest. One that is not `matchable` stays text, and hides the tokens that it overlaps.
    """
    # At each byte of each text:
    # 1. Walk the trie as far as it goes, and keep the last token that ends on the way.
    # 2. If there is one, end the stretch before it, and go on after it.
    count = 0
    for number in range(len(offsets) - 1):
        start = place = offsets[number]
        end = offsets[number + 1]
        while place < end:
            node = trie[0, data[np.uint64(place)]]
            token = -1
            stop = place + 1
            ahead = place + 1
            while node:
                if ends[node] >= 0:
                    token = ends[node]
                    stop = ahead
                node = trie[node, data[ahead]] if ahead < end else 0
                ahead += 1
            if token >= 0 and matchable[token]:
                found[count, 0] = start
                found[count, 1] = place
                found[count, 2] = token
                count += 1
                start = stop
            place = stop
        found[count, 0] = start
        found[count, 1] = end
        found[count, 2] = -1
        count += 1
    return count


@kernel
def normalize(data: Array, stretches: Ints, first: bool, later: bool, doubles: bool, out: Array) -> Ints:
    """Copies the stretches with each mark as a space, and returns their edges. The flags are those of `Spacing`."""
    edges = np.empty(len(stretches) + 1, np.int64)
    edges[0] = count = 0
    for number in range(len(stretches)):
        start = stretches[number, 0]
        stop = stretches[number, 1]
        space_due = later if number and stretches[number - 1, 2] >= 0 else first
        place = start
        while place < stop:
            byte = data[np.uint64(place)]
            if byte == 0xE2 and data[place + 1] == 0x96 and data[place + 2] == 0x81:
                byte = _SPACE
                place = place + 2
            if space_due and (doubles or byte != _SPACE):
                out[count] = _SPACE
                count += 1
            out[np.uint64(count)] = byte
            count += 1
            place += 1
            space_due = False
        edges[number + 1] = count
    return edges
