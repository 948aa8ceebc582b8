"""Goes through linked documents in their order, and finds for each a kept one whose real shingles are close enough."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import inlined, kernel
from tokenloom.select.copies.buckets import Links
from tokenloom.select.copies.minhash import SLOTS
from tokenloom.select.copies.read_cache import ReadCache, read
from tokenloom.select.copies.spill import Spilled

DEPTH = 8
"""How many kept documents each band proposes: the latest in its bucket."""
CHECKS = 8
"""How many of all that are proposed are compared by their shingles: those whose signatures agree most."""
_MARGIN = Fraction(1, 5)
"""Signatures that agree this much less than the threshold are 4.5 standard deviations short of it, or more."""
_BETWEEN_RELEASES = 512
"""Documents. Each may touch pages all over the spilled arrays."""
_RECENT = 1 << 17
"""The words of the latest records, which are read through the map."""
_MOST_COPIED = 512
"""More shingles than these are worth a page fault."""

# What is recorded of a kept document from its place on, in words of 64 bits. Before the place of any document lies a
# link of 32 bits for each band, so that all that a walk reads of one document is on one page.
_COUNT, _CONTENT, _SIGNATURE = range(3)
_SHINGLES = _SIGNATURE + SLOTS // 4


@dataclass(frozen=True)
class Shingled:
    """Some documents, in rising order, with all that they are compared by."""

    documents: Ints
    firsts: Ints
    """The first document of each one's record. Those of a record, such as a conversation's turns, may overlap."""
    contents: Array
    signatures: Array
    """The low 16 bits of each slot."""
    shingles: Array
    edges: Ints


class Verifier:
    """The first `fixed` documents are kept unseen. If there are any, the others are compared with those alone."""

    def __init__(self, links: Links, threshold: Fraction, fixed: int, folder: Path) -> None:
        self._links = links
        self._rule = np.array([*threshold.as_integer_ratio(), math.ceil((threshold - _MARGIN) * SLOTS), fixed, _RECENT])
        self._places = Spilled(folder / "places", np.int64, len(links.linked))
        """The place of each document's record. It is negated if the document went."""
        self._records = Spilled(folder / "records", np.uint64, 1)
        self._cache = ReadCache.empty()
        self._end = 1

    def judge(self, batch: Shingled) -> Ints:
        """For each that goes: itself, the kept one, the shingles in both and in either, and 1 for an exact copy."""
        self._records.reserve(
            self._end + (_SHINGLES + len(self._links.earlier)) * len(batch.documents) + len(batch.shingles)
        )
        found = np.zeros((len(batch.documents), 5), np.int64)
        found[:, 0] = batch.documents
        kept = self._links.earlier, self._places.array, self._records.array, self._cache
        with self._records.descriptor() as file:
            for first in range(0, len(found), _BETWEEN_RELEASES):
                at = slice(first, first + _BETWEEN_RELEASES)
                own = found[at], batch.firsts[at], batch.contents[at], batch.signatures[at]
                self._end = _judge(*own, batch.shingles, batch.edges[first:], *kept, file, self._end, self._rule)
                for spilled in (self._links, self._places, self._records):
                    spilled.release()
        return found[found[:, 1] > 0]


@inlined
def _record_links(document: int, earlier: Array, places: Ints, links: Array, place: int) -> None:
    """Records the latest kept document before this one in each of its buckets."""
    for band in range(len(earlier)):
        other = earlier[band, document]
        if places[other] < 0:
            # That one went, and its own link leads to a kept one. So no walk ever passes a removed document.
            other = links[-2 * places[other] - 1 - band]
        links[2 * place - 1 - band] = other


@inlined
def _propose(
    latest: Array, places: Ints, records: Array, file: int, recent: int, cache: ReadCache, proposed: Ints, heads: Array
) -> int:
    """Lists the kept documents that a record's bands propose, each once, and returns their number.

    `latest` is that record's links. `heads` gets each document's links and its record up to the shingles.
    """
    before = heads.shape[1] - _SHINGLES
    links = heads.view(np.uint32)
    count = 0
    for band in range(len(latest)):
        other = latest[len(latest) - 1 - band]
        for _ in range(DEPTH):
            if not other:
                break
            seen = 0
            for at in range(count):
                seen += (proposed[at] == other) * (at + 1)
            if not seen:
                proposed[count] = other
                read(records, file, recent, cache, places[other] - before, heads[count])
                count += 1
                seen = count
            other = links[seen - 1, 2 * before - 1 - band]
    return count


@inlined
def _agreement(one: Array, other: Array) -> int:
    equal = np.uint16(0)
    for slot in range(SLOTS):
        equal = np.uint16(equal + np.uint16(one[slot] == other[slot]))
    return int(equal)


@inlined
def _fill(table: Array, shingles: Array) -> int:
    """Enters the places of distinct shingles, from 1, and returns the mask of the part of the table that it used."""
    mask = 15
    while mask < 4 * len(shingles):
        mask = 2 * mask + 1
    table[: mask + 1] = 0
    for at in range(len(shingles)):
        place = int(np.int64(shingles[at] >> np.uint64(32))) & mask
        while table[place]:
            place = (place + 1) & mask
        table[place] = at + 1
    return mask


@inlined
def _shared(table: Array, mask: int, shingles: Array, others: Array, needed: int) -> int:
    """How many of the others are among the shingles. It stops early, with too low a count, if under `needed` are."""
    possible = len(others)
    for at in range(len(others)):
        place = int(np.int64(others[at] >> np.uint64(32))) & mask
        while table[place] and shingles[table[place] - 1] != others[at]:
            place = (place + 1) & mask
        possible -= table[place] == 0
        if possible < needed:
            break
    return possible


@kernel
def _judge(
    found: Ints,
    firsts: Ints,
    contents: Array,
    signatures: Array,
    shingles: Array,
    edges: Ints,
    earlier: Array,
    places: Ints,
    records: Array,
    cache: ReadCache,
    file: int,
    end: int,
    rule: Ints,
) -> int:
    """Fills in `found`, records the documents that stay from `end` on, and returns the new end."""
    numerator, denominator, least_agreement, fixed, recent_words = rule
    slots = records.view(np.uint16)
    links = records.view(np.uint32)
    proposed = np.empty(len(earlier) * DEPTH, np.int64)
    ranks = np.empty(len(proposed), np.int64)
    before = (len(earlier) + 1) // 2
    heads = np.empty((len(proposed), before + _SHINGLES), np.uint64)
    their_slots = heads.view(np.uint16)
    copied = np.empty(_MOST_COPIED, np.uint64)
    table = np.empty(8 * len(shingles) + 16, np.uint32)
    for number in range(len(found)):
        document = found[number, 0]
        own = shingles[edges[number] : edges[number + 1]]
        # 1. Rank what the bands propose: by the slots that agree, and then the earliest first.
        start = end + before
        recent = end - recent_words if file >= 0 else 0
        _record_links(document, earlier, places, links, start)
        latest = links[2 * start - len(earlier) : 2 * start]
        count = _propose(latest, places, records, file, recent, cache, proposed, heads) if document > fixed else 0
        for at in range(count):
            agreement = _agreement(signatures[number], their_slots[at, 4 * (before + _SIGNATURE) :])
            is_ranked = agreement >= least_agreement and proposed[at] < firsts[number]
            ranks[at] = (agreement << 32) + (0xFFFFFFFF - proposed[at]) if is_ranked else -1
        # 2. Compare the best by their shingles. The first that is close enough decides.
        mask = 0
        for _ in range(min(count, CHECKS)):
            best = np.argmax(ranks[:count])
            if ranks[best] < 0:
                break
            ranks[best] = -1
            size = int(np.int64(heads[best, before + _COUNT]))
            is_exact = heads[best, before + _CONTENT] == contents[number]
            total = len(own) + size
            needed = -(-numerator * total // (numerator + denominator))
            if needed > min(len(own), size) or not (total or is_exact):
                continue
            first = places[proposed[best]] + _SHINGLES
            others = records[first : first + size]
            if first < recent and size <= len(copied):
                others = copied[:size]
                read(records, file, recent, cache, first, others)
            mask = mask or _fill(table, own)
            shared = _shared(table, mask, own, others, needed)
            if shared >= needed:
                found[number, 1] = proposed[best]
                found[number, 2] = shared
                found[number, 3] = total - shared
                found[number, 4] = is_exact
                break
        # 3. Record it, if later documents may be compared with it.
        if fixed and document > fixed:
            continue
        end = start
        if found[number, 1]:
            places[document] = -end
        else:
            places[document] = end
            records[end + _COUNT] = len(own)
            records[end + _CONTENT] = contents[number]
            for at in range(SLOTS):
                slots[4 * (end + _SIGNATURE) + at] = signatures[number, at]
            for at in range(len(own)):
                records[end + _SHINGLES + at] = own[at]
            end += _SHINGLES + len(own)
    return end
