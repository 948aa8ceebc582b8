"""Sums up the documents that a split takes from its shards, and lists them as extents."""

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.store.columns import COLUMN_HASHES
from tokenloom.store.manifest import SplitInfo
from tokenloom.store.shard import TOKENS, Shard


def describe(
    shards: list[Shard], first: int, taken: Iterable[Array] | None = None, append: Callable[[Ints], None] | None = None
) -> SplitInfo:
    """`first` is the manifest's number for the first shard. `taken` flags each shard's documents; None takes all.

    `append` gets the table of extents, some rows at a time.
    """
    fingerprint = xxhash.xxh3_128()
    size = 0
    totals = np.zeros(3, np.int64)
    flags = (np.ones(shard.rows("hashes"), bool) for shard in shards) if taken is None else taken
    for number, (shard, flag) in enumerate(zip(shards, flags, strict=True), first):
        if not flag.any():
            continue
        fingerprint.update(fingerprinted(shard, flag, shard.array))
        size += int(shard.array("origins")[:, 2][flag].sum())
        marks = before_documents(shard, edges_of(flag))
        starts, amounts = marks[::2], marks[1::2] - marks[::2]
        if append:
            before = totals + np.cumsum(amounts, axis=0) - amounts
            append(np.column_stack([before, np.full(len(starts), number), starts]))
        totals += amounts.sum(axis=0)
    if append:
        append(np.array([[*totals, 0, 0, 0, 0]], np.int64))
    return SplitInfo((first, first + len(shards)), None, int(totals[0]), int(totals[1]), size, fingerprint.hexdigest())


def fingerprinted(shard: Shard, flags: Array, read: Callable[[str], Array]) -> bytes:
    """What the flagged documents add to a split's fingerprint. `read` gives an array of the shard."""
    hashes = read("hashes")[:, TOKENS][flags]
    if shard.info.columns:
        hashes = np.column_stack([hashes, read(COLUMN_HASHES)[flags]])
    return hashes.tobytes()


def edges_of(flags: Array) -> Ints:
    """Where each run of set flags starts and stops, in turn."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False))


def before_documents(shard: Shard, documents: Ints) -> Ints:
    """For each: the documents, the tokens and the trained tokens that come before it in the shard."""
    tokens = trained = shard.array("offsets")[documents]
    if "mask" in shard.info.arrays:
        # No run crosses a document's boundary, so this is the count before the next run.
        runs = shard.array("mask")
        trained = np.append(runs[:, 2], shard.info.trained)[np.searchsorted(runs[:, 0], tokens)]
    return np.column_stack([documents, tokens, trained])
