"""dedupe, holdout, sample and max_validation: which documents of some shards go to which split.

Each document has one byte on disk for its fate, and the shards' hashes are read a shard at a time.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, bounds, groups
from tokenloom.store.shard import CONTENT, GROUP, Shard

KEPT, HELD_OUT, REMOVED = range(3)
# Documents whose hashes are sorted in memory at once, at 24 bytes each.
PARTITION = 2_000_000


class Fates:
    def __init__(self, shards: list[Shard], scratch: Path) -> None:
        self._shards, self._scratch = shards, scratch
        self._bounds = bounds([shard.rows("hashes") for shard in shards]).tolist()
        # Real blocks: a map of a sparse file on a full disk kills the process.
        with (scratch / "fates").open("wb") as file:
            for start, stop in itertools.pairwise(self._bounds):
                file.write(bytes(stop - start))
            file.write(bytes(1))  # an empty file cannot be mapped
        self._fates = np.memmap(scratch / "fates", np.uint8, "r+")

    def of_shards(self) -> Iterator[Array]:
        for start, stop in itertools.pairwise(self._bounds):
            yield self._fates[start:stop]

    def _with_hashes(self) -> Iterator[tuple[Array, Array]]:
        return zip(self.of_shards(), (shard.array("hashes") for shard in self._shards), strict=True)

    def dedupe(self) -> int:
        """Keeps the first copy of each document. Returns how many were removed."""
        partitions = self._bounds[-1] // PARTITION + 1
        for start, (_, hashes) in zip(self._bounds, self._with_hashes(), strict=False):
            rows = np.column_stack([hashes[:, [GROUP, CONTENT]], np.arange(start, start + len(hashes), dtype="u8")])
            for partition, at in groups(rows[:, 1] % np.uint64(partitions)):
                with (self._scratch / f"partition-{partition}").open("ab") as file:
                    file.write(rows[at].tobytes())
        removed = 0
        for path in self._scratch.glob("partition-*"):
            rows = np.fromfile(path, np.uint64).reshape(-1, 3)
            path.unlink()
            rows = rows[np.lexsort((rows[:, 0], rows[:, 1]))]
            copies = rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)]
            self._fates[copies] = REMOVED
            removed += len(copies)
        return removed

    def hold_out(self, fraction: float) -> None:
        for fates, hashes in self._with_hashes():
            fates[(fates == KEPT) & is_held_out(hashes, fraction)] = HELD_OUT

    def cap(self, fate: int, most: int, key: int) -> int:
        """Of the documents with this fate, keeps those with the smallest keyed hashes. Returns how many went."""

        def ranks() -> Iterator[tuple[Array, Array, Array]]:
            for fates, hashes in self._with_hashes():
                at = np.flatnonzero(fates == fate)
                yield fates, at, _scramble(hashes[at, CONTENT] ^ np.uint64(key))

        # The top 16 bits narrow the threshold down to one bin, which is small enough to sort.
        histogram = np.zeros(1 << 16, np.int64)
        for _, _, rank in ranks():
            histogram += np.bincount((rank >> 48).astype(np.int64), minlength=1 << 16)
        before = bounds(histogram)
        if before[-1] <= most:
            return 0
        edge = int(np.searchsorted(before, most, "right")) - 1
        near = np.sort(np.concatenate([rank[rank >> 48 == edge] for _, _, rank in ranks()]))
        threshold = near[most - before[edge]]
        ties = most - int(before[edge]) - int(np.searchsorted(near, threshold))
        for fates, at, rank in ranks():
            equal = at[rank == threshold]
            fates[at[rank > threshold]] = fates[equal[ties:]] = REMOVED
            ties = max(0, ties - len(equal))
        return int(before[-1]) - most


def is_held_out(hashes: Array, fraction: float) -> Array:
    return hashes[..., GROUP] < np.uint64(int(Fraction(str(fraction)) * (1 << 64)))


def _scramble(values: Array) -> Array:
    """SplitMix64's finalizer."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
