"""Computes a fingerprint from a store's shards: to join stores, and to compare two of different definitions."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.store.files import StoreFiles
from tokenloom.store.fingerprint import WordSum, is_large, is_summed, of_layers
from tokenloom.store.manifest import DOCUMENTS, SHARD
from tokenloom.store.shard import Shard, words_of
from tokenloom.store.side_by_side import side_by_side


def fingerprint_of(parts: Iterable[tuple[StoreFiles, Ints]], summed: bool) -> str:
    """Of the documents that some tables of extents list, end to end. `summed` says by which definition."""
    streamed = xxhash.xxh3_128()
    total = WordSum()
    for files, extents in parts:
        for found in _read(files, extents, summed):
            if isinstance(found, WordSum):
                total += found
            else:
                streamed.update(found.data)
    return total.fingerprint if summed else streamed.hexdigest()


def layered_fingerprint(files: StoreFiles, extents: Ints, layers: list[int], summed: bool) -> str:
    """Of a repeated split, whose layers start at these rows. With `summed`, those that are large are summed."""
    tables = [extents[first : stop + 1] for first, stop in itertools.pairwise(layers)]
    sizes = [int(table[-1, DOCUMENTS] - table[0, DOCUMENTS]) for table in tables]
    return of_layers(
        [fingerprint_of([(files, table)], summed and is_large(size)) for table, size in zip(tables, sizes, strict=True)]
    )


def has_fingerprint(files: StoreFiles, split: str, fingerprint: str) -> bool:
    """Whether the split has the documents that this stands for. Reads hashes only if the definitions differ."""
    own = files.manifest.splits[split].fingerprint
    if is_summed(own) != is_summed(fingerprint):
        own = fingerprint_of([(files, files.extents(split))], is_summed(fingerprint))
    return own == fingerprint


def _read(files: StoreFiles, extents: Ints, summed: bool) -> Iterator[WordSum | Array]:
    """For each shard in turn, the words that the table takes of it, or their sum."""
    taken = files.taken_by(extents)

    def read(number: int) -> WordSum | Array:
        if not (flags := taken(number)).any():
            return np.zeros(0, np.uint64)
        shard: Shard = files.whole_shard(number)
        if summed and flags.all():
            return shard.sums().words
        words = words_of(shard.checked, bool(shard.info.columns), flags)
        return WordSum.of(words) if summed else words

    numbers = range(int(extents[0, SHARD]), int(extents[-2, SHARD]) + 1)
    return side_by_side(read, numbers, max(place.parallel_requests for place in files.places))
