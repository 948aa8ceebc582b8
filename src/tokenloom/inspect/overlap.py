"""Finds the held-out documents that `held_out_copies: keep` trains on, by the hash of their content.

Held-out hashes are taken a bounded number at a time, and the training hashes stream past them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, bounds
from tokenloom.select.hash_set import HashSet
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.shard import CONTENT

# Held-out documents in memory at once, at about 40 bytes each, and documents read at once.
AT_ONCE = 1 << 21
CHUNK = 1 << 18

Split = tuple[str, str]
"""The names of a source and of one of its splits."""


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """One held-out split that has copies in training data."""

    source: str
    split: str
    documents: int
    trained_on: int
    """Its documents that have a copy in any training store."""
    by_source: dict[str, int]
    """Its documents that have a copy in each."""
    file: str
    line: int
    """Where the first of them came from."""


def find_overlaps(held_out: Mapping[Split, DocumentIndex], training: Mapping[str, DocumentIndex]) -> list[Overlap]:
    """Counts the documents of each held-out split that have a copy in a training source."""
    totals: Counter[Split] = Counter()
    by_source: dict[Split, Counter[str]] = {split: Counter() for split in held_out}
    firsts: dict[Split, int] = {}
    for parts in _held_out_groups(held_out):
        edges = bounds([len(hashes) for _, _, hashes in parts])
        loaded = np.concatenate([hashes for _, _, hashes in parts])
        wanted = HashSet(loaded)
        place = np.searchsorted(wanted.sorted, loaded)
        anywhere = np.zeros(len(place), bool)
        for name, index in training.items():
            hits = _found_in(index, wanted)[place]
            for (split, _, _), count in zip(parts, np.add.reduceat(hits, edges[:-1]).tolist(), strict=True):
                by_source[split][name] += count
            anywhere |= hits
        for (split, first, hashes), edge in zip(parts, edges.tolist(), strict=False):
            if len(found := np.flatnonzero(anywhere[edge : edge + len(hashes)])):
                totals[split] += len(found)
                firsts.setdefault(split, first + int(found[0]))
    overlaps = []
    for split, document in firsts.items():
        file, line = held_out[split].origins(np.array([document]))[0]
        overlaps.append(
            Overlap(
                source=split[0],
                split=split[1],
                documents=held_out[split].count,
                trained_on=totals[split],
                by_source=dict(+by_source[split]),
                file=file,
                line=line,
            )
        )
    return overlaps


def _hashes(index: DocumentIndex) -> Iterator[tuple[int, Array]]:
    """Yields chunks of content hashes, each with the number of its first document."""
    for first in range(0, index.count, CHUNK):
        yield first, index.column("hashes", np.arange(first, min(first + CHUNK, index.count)))[:, CONTENT].copy()


def _held_out_groups(held_out: Mapping[Split, DocumentIndex]) -> Iterator[list[tuple[Split, int, Array]]]:
    """Groups held-out hashes, about AT_ONCE at a time. Small splits share a scan of the training hashes."""
    parts = []
    size = 0
    for split, index in held_out.items():
        for first, hashes in _hashes(index):
            parts.append((split, first, hashes))
            size += len(hashes)
            if size >= AT_ONCE:
                yield parts
                parts = []
                size = 0
    if parts:
        yield parts


def _found_in(index: DocumentIndex, wanted: HashSet) -> Array:
    """Whether the store has each of these hashes, in their sorted order."""
    found = np.zeros(len(wanted.sorted), bool)
    for _, hashes in _hashes(index):
        found[wanted.find(hashes)[1]] = True
    return found
