"""Finds test items among the words of documents, by the rule in docs/guides/decontamination.md.

Each word of a document costs one hash of a phrase and one look at a small table of bits. Only the phrases that pass
are looked up, and only the items that have enough of them are scored.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, expand
from tokenloom.compiled import inlined, kernel
from tokenloom.words import Words, are_digits

PHRASE = 5
"""The words in each n-gram. An item with fewer is *short*, and matches only at the start of a document."""
FEWEST = 3
"""An item with fewer words is not searched for."""
FEWEST_DIGITS = 16
"""Nor is one that has nothing but digits, and fewer than these."""
ENOUGH = 8
"""The fewest words that make a match of part of an item."""
COMMON = 3
"""A phrase that so many different items of one file have is boilerplate."""
WINDOW = 2
"""The phrases of a match lie within so many times the item's length."""

DOCUMENT, ITEM, FOUND, TOTAL, START, STOP = range(6)
"""The columns of a table of matches. FOUND of the item's TOTAL words are among the document's words START:STOP."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ItemIndex(NamedTuple):
    """The items' words, and a table of their phrases that is sorted by hash."""

    words: Array
    edges: Ints
    counts: Array
    """For each word, whether it counts in its item's score."""
    total: Ints
    """For each item, how many words count."""
    needed: Ints
    """And how many of them make a match. 0 where the item has to be there word for word."""
    is_spelled: Array
    """For each word, whether it counts and is no digit."""
    spelled_needed: Ints
    """For each item, how many of those a match needs, so that a list of numbers alone makes none."""
    bits: Array
    """Has a bit set for each phrase, chosen by the hash shifted right by `shift`."""
    shift: np.uint64
    phrases: Array
    items: Ints
    places: Ints
    """Where each phrase starts in its item."""
    openings: Array
    """The first words of the short items, sorted."""
    short: Ints
    """Those items, in the same order."""


def usable_lengths(words: Words) -> Ints:
    """The number of words of each item, or 0 for a few digits, which countless pages have."""
    lengths = np.diff(words.edges)
    digits = np.diff(bounds(are_digits(words.hashes))[words.edges])
    return np.where((digits == lengths) & (digits < FEWEST_DIGITS), 0, lengths)


def index_items(words: Words, files: Ints, thresholds: list[float]) -> ItemIndex:
    """`files` has the number of each item's file, and `thresholds` one for each file."""
    hashes = np.array(words.hashes, np.uint64)
    edges = np.array(words.edges, np.int64)
    lengths = usable_lengths(words)
    # 1. List the phrases of each item. One that an item repeats is kept where it first stands.
    items, places = expand(np.maximum(lengths - PHRASE + 1, 0))
    phrases = np.zeros(len(items), np.uint64)
    for nth in range(PHRASE):
        phrases = (phrases + hashes[edges[items] + places + nth]) * _MULTIPLIER
    order = np.argsort(phrases, kind="stable")
    phrases = phrases[order]
    items = items[order]
    places = places[order]
    is_first = _starts_run(phrases, items)
    starts = edges[items] + places
    # 2. Count the different items of its file that have each phrase, and mark the words that count.
    run = np.cumsum(_starts_run(phrases, files[items])) - 1
    sharing = np.bincount(run, is_first & _is_original(hashes, edges, files)[items])[run]
    is_common = sharing >= COMMON
    counts = _covered(starts[is_first], len(hashes)) & ~_covered(starts[is_common], len(hashes))
    total = np.diff(bounds(counts)[edges])
    is_spelled = counts & ~are_digits(hashes)
    spelled = np.diff(bounds(is_spelled)[edges])
    # 3. An item with too few such words has to be found whole, and is looked up by its rarest phrase alone.
    is_whole = (total < ENOUGH) | (spelled == 0)
    shares = [Fraction(str(threshold)) for threshold in thresholds]
    least = [-(-shares[file] * count // 1) for file, count in zip(files.tolist(), total.tolist(), strict=True)]
    needed = np.where(is_whole, 0, np.maximum(np.array(least, np.int64), ENOUGH))
    kept = is_first & ~is_common & ~is_whole[items]
    by_rarity = np.flatnonzero(is_whole[items])
    by_rarity = by_rarity[np.lexsort((sharing[by_rarity], items[by_rarity]))]
    kept[by_rarity[_starts_run(items[by_rarity])]] = True
    # 4. Set one bit in about 64, so that few other phrases pass.
    width = (64 * int(kept.sum()) + 64).bit_length()
    shift = np.uint64(64 - width)
    bits = np.zeros(1 << (width - 3), np.uint8)
    slots = (phrases[kept] >> shift).astype(np.int64)
    np.bitwise_or.at(bits, slots >> 3, (1 << (slots & 7)).astype(np.uint8))
    short = np.flatnonzero((lengths >= FEWEST) & (lengths < PHRASE))
    short = short[np.argsort(hashes[edges[short]], kind="stable")]
    return ItemIndex(
        words=hashes,
        edges=edges,
        counts=counts,
        total=np.where(is_whole, lengths, total),
        needed=needed,
        is_spelled=is_spelled,
        spelled_needed=(spelled + 1) // 2,
        bits=bits,
        shift=shift,
        phrases=phrases[kept],
        items=items[kept],
        places=places[kept],
        openings=hashes[edges[short]],
        short=short,
    )


def _starts_run(*columns: Array) -> Array:
    """Flags the rows that differ from the one before."""
    flags = np.ones(len(columns[0]), bool)
    flags[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return flags


def _is_original(hashes: Array, edges: Ints, files: Ints) -> Array:
    """Flags the items whose words no earlier item of their file has."""
    firsts: dict[tuple[int, bytes], int] = {}
    for item, file in enumerate(files.tolist()):
        firsts.setdefault((file, hashes[edges[item] : edges[item + 1]].tobytes()), item)
    flags = np.zeros(len(files), bool)
    flags[list(firsts.values())] = True
    return flags


def _covered(starts: Ints, size: int) -> Array:
    """Flags the words of the phrases that start at these places."""
    flags = np.zeros(size, bool)
    for nth in range(PHRASE):
        flags[starts + nth] = True
    return flags


def find_items(index: ItemIndex, words: Words) -> Ints:
    """The table of matches of all but the short items. A document that has an item in several places has several."""
    return _find_items(index, words.hashes, words.edges)


def find_short_items(index: ItemIndex, words: Words) -> Ints:
    """The table of the documents that start with a short item."""
    lengths = np.diff(words.edges)
    documents = np.flatnonzero(lengths >= FEWEST)
    firsts = words.hashes[words.edges[documents]]
    low = np.searchsorted(index.openings, firsts)
    run, nth = expand(np.searchsorted(index.openings, firsts, "right") - low)
    documents = documents[run]
    items = index.short[low[run] + nth]
    sizes = index.total[items]
    is_match = sizes <= lengths[documents]
    for place in range(1, PHRASE - 1):
        at = np.flatnonzero(is_match & (sizes > place))
        is_match[at] = words.hashes[words.edges[documents[at]] + place] == index.words[index.edges[items[at]] + place]
    return np.column_stack([documents, items, sizes, sizes, np.zeros_like(sizes), sizes])[is_match]


@inlined
def _with_room(table: Ints, used: int) -> Ints:
    """The table, or a larger copy if it is full."""
    return table if used < len(table) else np.concatenate((table, table))


@kernel
def _next_candidate(hashes: Array, at: int, end: int, bits: Array, shift: np.uint64) -> int:
    """The first place in at:end at which a phrase starts whose bit is set, or else `end`."""
    for place in range(at, end):
        slot = _phrase_at(hashes, np.uint64(place)) >> shift
        if bits[slot >> np.uint64(3)] >> (slot & np.uint64(7)) & np.uint64(1):
            return place
    return end


@inlined
def _phrase_at(hashes: Array, place: np.uint64) -> np.uint64:
    phrase = np.uint64(0)
    for nth in range(PHRASE):
        phrase = (phrase + hashes[place + np.uint64(nth)]) * _MULTIPLIER
    return phrase


@kernel
def _find_items(index: ItemIndex, hashes: Array, edges: Ints) -> Ints:
    matches = np.empty((16, 6), np.int64)
    matched = 0
    hits = np.empty((256, 3), np.int64)  # an item, the place in the document, and the place in the item
    depths = np.zeros(len(index.words), np.int32)
    for document in range(len(edges) - 1):
        text = hashes[edges[document] : edges[document + 1]]
        # 1. List the phrases that the document shares with items.
        used = 0
        end = len(text) - PHRASE + 1
        at = _next_candidate(text, 0, end, index.bits, index.shift)
        while at < end:
            phrase = _phrase_at(text, np.uint64(at))
            entry = np.searchsorted(index.phrases, phrase)
            while entry < len(index.phrases) and index.phrases[entry] == phrase:
                item = index.items[entry]
                place = index.places[entry]
                if index.needed[item] or _stands_at(index, item, text, at - place):
                    hits = _with_room(hits, used)
                    hits[used, 0] = item
                    hits[used, 1] = at
                    hits[used, 2] = place
                    used += 1
                entry += 1
            at = _next_candidate(text, at + 1, end, index.bits, index.shift)
        if not used:
            continue
        # 2. Score each item by its own hits.
        own = hits[np.argsort(hits[:used, 0].copy(), kind="mergesort")]
        first = 0
        for stop in range(1, used + 1):
            item = own[first, 0]
            if stop < used and own[stop, 0] == item:
                continue
            if (stop - first) * PHRASE >= index.needed[item]:
                for found, start, after in _places_of(index, item, own[first:stop], depths):
                    matches = _with_room(matches, matched)
                    for column, value in enumerate((document, item, found, index.total[item], start, after)):
                        matches[matched, column] = value
                    matched += 1
            first = stop
    return matches[:matched].copy()


@inlined
def _stands_at(index: ItemIndex, item: int, text: Array, start: int) -> bool:
    """Whether the text has all the item's words from this place on."""
    size = index.total[item]
    if start < 0 or start + size > len(text):
        return False
    same = 0
    while same < size and text[start + same] == index.words[index.edges[item] + same]:
        same += 1
    return bool(same == size)


@kernel
def _places_of(index: ItemIndex, item: int, hits: Ints, depths: Array) -> list[tuple[int, int, int]]:
    """(words found, start, stop) of each place where a document has an item. `depths` is zero before and after.

    A window slides over the hits, and `depths` says how many of its phrases cover each word of the item. Of
    consecutive windows that find enough, the first that finds the most is taken.
    """
    base = index.edges[item]
    size = index.edges[item + 1] - base
    if not index.needed[item]:
        return [(size, hit[1] - hit[2], hit[1] - hit[2] + size) for hit in hits]
    places = []
    tally = np.zeros(2, np.int64)
    best = (0, 0, 0)
    tail = 0
    for head in range(len(hits)):
        _cover(index, depths, base + hits[head, 2], 1, tally)
        while hits[head, 1] + PHRASE - hits[tail, 1] > WINDOW * size:
            _cover(index, depths, base + hits[tail, 2], -1, tally)
            tail += 1
        found, spelled = tally
        is_enough = found >= index.needed[item] and spelled >= index.spelled_needed[item]
        if not is_enough and best[0]:
            places.append(best)
            best = (0, 0, 0)
        elif is_enough and found > best[0]:
            best = (int(found), _start_of(index, depths, base, hits[tail : head + 1], tally), hits[head, 1] + PHRASE)
    if best[0]:
        places.append(best)
    depths[base : base + size] = 0
    return places


@inlined
def _cover(index: ItemIndex, depths: Array, start: int, change: int, tally: Ints) -> None:
    """Adds a phrase to the window, or takes it out. `tally` has the words found, and those that are no digits."""
    for word in range(start, start + PHRASE):
        was_covered = depths[word] > 0
        depths[word] += change
        if was_covered != (depths[word] > 0):
            tally[0] += change * index.counts[word]
            tally[1] += change * index.is_spelled[word]


@kernel
def _start_of(index: ItemIndex, depths: Array, base: int, window: Ints, tally: Ints) -> int:
    """Where the window starts, without those of its first phrases that add nothing to it."""
    found = tally[0]
    taken = 0
    while tally[0] == found:
        _cover(index, depths, base + window[taken, 2], -1, tally)
        taken += 1
    for hit in range(taken):
        _cover(index, depths, base + window[hit, 2], 1, tally)
    return int(window[taken - 1, 1])
