"""Runs a search for copies, on all cores and in bounded memory, and gives its table of matches."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.cache.cache import Allocate
from tokenloom.cores import count_cores, in_order
from tokenloom.errors import TokenloomError
from tokenloom.select.copies import minhash
from tokenloom.select.copies.buckets import Links
from tokenloom.select.copies.documents import COLUMNS, VERSION, Part, Search, parts_of
from tokenloom.select.copies.records import firsts_of_records
from tokenloom.select.copies.spill import scratch, table_of
from tokenloom.select.copies.verify import Shingled, Verifier
from tokenloom.select.selection import Scope
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import CONTENT, TOKENS
from tokenloom.words import OwnTextUnknown, Words, join_digits

_MOST_DOCUMENTS = (1 << 32) - 2
# The tokens that one thread takes at a time. A document counts as 128 more, for its signature.
_TO_SIGN = 1 << 22
_TO_SHINGLE = 1 << 20
_BLOCK = 1 << 15
_CORES_FOR_BLOCK = 4
"""About as many as one block keeps busy."""
_MOST_READERS = 8
"""More threads than this would only wait for the one that verifies."""


def find_matches(scope: Scope, search: Search) -> Array:
    """The table of matches, as `documents.py` describes it."""
    with scratch(scope) as folder:
        searcher = _Searcher(scope, search, folder)
        return table_of(map(searcher.located, searcher.matches()), COLUMNS, folder)


@dataclass(frozen=True)
class _Block:
    """Up to _BLOCK consecutive documents of a shard, whose signatures are cached together."""

    part: Part
    start: int
    lengths: Ints
    """Of all of them, in tokens."""
    rows: Ints
    contents: Array
    """Of those that the search takes."""


@dataclass(frozen=True)
class _Portion:
    """Documents of one part, for one thread to shingle. `Shingled` describes the columns."""

    part: Part
    rows: Ints
    documents: Ints
    firsts: Ints
    contents: Array


def _portions(rows: Ints, lengths: Ints, tokens: int) -> list[Ints]:
    """Divides documents among threads, about this many tokens to each."""
    work = np.cumsum(lengths + minhash.SLOTS)
    return np.split(rows, np.flatnonzero(np.diff(work // tokens)) + 1)


class _Searcher:
    """One search. Its documents are numbered from 1: first the others, and then its own."""

    def __init__(self, scope: Scope, search: Search, folder: Path) -> None:
        self._scope = scope
        self._search = search
        self._folder = folder
        self._cores = count_cores()
        others = parts_of(scope, search.others, 1)
        self._fixed = sum(part.count for part in others)
        self._parts = others + parts_of(scope, (search.own,), self._fixed + 1)
        self._total = sum(part.count for part in self._parts)
        if self._total > _MOST_DOCUMENTS:
            raise TokenloomError(
                f'Source "{scope.name}": {self._total:,} documents would be compared for copies, and the limit is '
                f"{_MOST_DOCUMENTS:,}. Divide the source, or remove copies beforehand."
            )
        self._firsts = np.array([part.first for part in self._parts], np.int64)
        self._words = {name: scope.words(name) for name in search.sources if search.threshold}
        self._rows = functools.lru_cache(4)(lambda number: self._parts[number].rows)

    def matches(self) -> Iterator[Ints]:
        """Rows as `Verifier.judge` gives them."""
        if self._total == self._fixed or (self._search.others and not self._fixed):
            return iter(())
        if self._search.threshold is None:
            return self._exact()
        return self._near(Fraction(str(self._search.threshold)))

    def located(self, found: Ints) -> Array:
        """Rows of the table of matches."""
        own = self._places(found[:, 0])
        return np.column_stack([own[:, 1:], self._places(found[:, 1]), found[:, 2:]]).astype(np.uint32)

    def _places(self, documents: Ints) -> Ints:
        """The source, shard and row of each."""
        places = np.empty((len(documents), 3), np.int64)
        for number, chosen in groups(np.searchsorted(self._firsts, documents, "right") - 1):
            part = self._parts[number]
            places[chosen, :2] = self._search.sources.index(part.source), part.shard
            places[chosen, 2] = self._rows(number)[documents[chosen] - part.first]
        return places

    def _checked(self, part: Part, name: str) -> Array:
        return self._scope.stores[part.source].whole_shard(part.shard).checked(name)

    def _batches(self, part: Part, rows: Ints) -> Iterator[tuple[Ints, Words]]:
        try:
            for own, words in self._words[part.source].batches(part.shard, rows):
                yield own, join_digits(words)
        except OwnTextUnknown as error:
            raise TokenloomError(f'Source "{part.source}": {error}') from None

    def _exact(self) -> Iterator[Ints]:
        """The hashes of the content and of the tokens serve as two bands, which need no verifying."""
        keys = (self._checked(part, "hashes")[part.rows][:, [CONTENT, TOKENS]].T for part in self._parts)
        links = Links(keys, 2, self._total, self._fixed, self._folder)
        for first in range(self._fixed + 1, self._total + 1, _BLOCK):
            by_content, by_tokens = links.earlier[:, first : first + _BLOCK]
            others = np.where(by_content > 0, by_content, by_tokens)
            at = np.flatnonzero(others)
            yield np.column_stack([first + at, others[at], np.tile([0, 0, 1], (len(at), 1))])
            links.release()

    def _near(self, threshold: Fraction) -> Iterator[Ints]:
        width = minhash.band_width(threshold)
        links = Links(
            self._band_keys(width), minhash.SLOTS // width, self._total, self._fixed or self._total, self._folder
        )
        verifier = Verifier(links, threshold, self._fixed, self._folder)
        for batches in in_order(self._shingle, self._linked(links), min(self._cores, _MOST_READERS)):
            yield from map(verifier.judge, batches)

    def _band_keys(self, width: int) -> Iterator[Array]:
        def keys(block: _Block) -> Array:
            signed = self._signatures(block)[block.rows - block.start]
            return minhash.band_keys(signed, block.contents, width)

        return in_order(keys, self._blocks(), max(2, self._cores // _CORES_FOR_BLOCK))

    def _blocks(self) -> Iterator[_Block]:
        for part in self._parts:
            contents = self._checked(part, "hashes")[:, CONTENT]
            offsets = self._checked(part, "offsets")
            rows = part.rows
            for number, chosen in groups(rows // _BLOCK):
                start = number * _BLOCK
                lengths = np.diff(offsets[start : start + _BLOCK + 1])
                yield _Block(part, start, lengths, rows[chosen], contents[rows[chosen]])

    def _signatures(self, block: _Block) -> IndexArray:
        """Of all its documents, whichever a search takes. They belong to the shard, and stay while it does."""
        part = block.part
        entry = self._scope.stores[part.source].manifest.shards[part.shard]

        def build(_: Allocate) -> dict[str, Array]:
            signed = np.empty((len(block.lengths), minhash.SLOTS), np.uint32)

            def sign(rows: Ints) -> None:
                for own, words in self._batches(part, rows):
                    signed[own - block.start] = minhash.signatures(words.hashes, words.edges)

            all_rows = block.start + np.arange(len(signed))
            list(in_order(sign, _portions(all_rows, block.lengths, _TO_SIGN), min(self._cores, _CORES_FOR_BLOCK)))
            return {"signatures": signed}

        what = ["signatures", VERSION, entry.checksum, block.start, _BLOCK, self._scope.words_identity(part.source)]
        return self._scope.cache.shared_index(entry.name.partition("-")[0], what, build)["signatures"]

    def _linked(self, links: Links) -> Iterator[_Portion]:
        """The documents that share a band with any other."""
        records = firsts_of_records(self._scope, self._parts, self._fixed + 1, self._words)
        for part, firsts in zip(self._parts, records, strict=True):
            if len(at := np.flatnonzero(links.linked[part.first : part.first + part.count])):
                rows = part.rows
                contents = self._checked(part, "hashes")[:, CONTENT]
                lengths = np.diff(self._checked(part, "offsets"))
                for own in _portions(at, lengths[rows[at]], _TO_SHINGLE):
                    yield _Portion(part, rows[own], part.first + own, firsts[own], contents[rows[own]])

    def _shingle(self, portion: _Portion) -> list[Shingled]:
        batches = []
        for own, words in self._batches(portion.part, portion.rows):
            at = np.searchsorted(portion.rows, own)
            signed = minhash.signatures(words.hashes, words.edges).astype(np.uint16)
            sets = minhash.shingle_sets(words.hashes, words.edges)
            batches.append(Shingled(portion.documents[at], portion.firsts[at], portion.contents[at], signed, *sets))
        return batches
