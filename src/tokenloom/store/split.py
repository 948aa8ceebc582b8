"""Sums up the documents that a split takes from its shards, and lists them as extents."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.store import npy
from tokenloom.store.manifest import SplitInfo
from tokenloom.store.shard import TOKENS, Shard


def describe(shards: list[Shard], first: int, taken: Iterable[Array] | None, extents: Path) -> SplitInfo:
    """`first` is the manifest's number for the first shard. `taken` flags each shard's documents; None takes all."""
    fingerprint, size, totals = xxhash.xxh3_128(), 0, np.zeros(3, np.int64)
    writer = None if taken is None else npy.Writer(extents)
    flags = (np.ones(shard.rows("hashes"), bool) for shard in shards) if taken is None else taken
    for number, (shard, flag) in enumerate(zip(shards, flags, strict=True), first):
        if not flag.any():
            continue
        fingerprint.update(shard.array("hashes")[:, TOKENS][flag].tobytes())
        size += int(shard.array("origins")[:, 2][flag].sum())
        edges = np.flatnonzero(np.diff(flag, prepend=False, append=False))
        offsets = shard.array("offsets")[edges]
        marks = np.column_stack([edges, offsets, _trained_before(shard, offsets)])
        starts, amounts = marks[::2], marks[1::2] - marks[::2]
        if writer:
            before = totals + np.cumsum(amounts, axis=0) - amounts
            writer.append(np.column_stack([before, np.full(len(starts), number), starts]))
        totals += amounts.sum(axis=0)
    if writer:
        writer.append(np.array([[*totals, 0, 0, 0, 0]], np.int64))
    table = writer.finish() if writer else None
    return SplitInfo((first, first + len(shards)), table, int(totals[0]), int(totals[1]), size, fingerprint.hexdigest())


def _trained_before(shard: Shard, boundaries: Ints) -> Ints:
    """No run crosses a document's boundary, so this is the count before the next run."""
    if "mask" not in shard.info.arrays:
        return boundaries
    runs = shard.array("mask")
    return np.append(runs[:, 2], shard.info.trained)[np.searchsorted(runs[:, 0], boundaries)]
