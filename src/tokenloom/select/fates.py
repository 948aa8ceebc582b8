"""dedupe, holdout, sample and max_validation: which documents of some shards go to which split.

Each document has one byte on disk for its fate, and the shards' hashes are read a shard at a time.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, bounds, groups
from tokenloom.store.shard import CONTENT, GROUP, HELD_OUT, Shard

REMOVED = 255
"""Any other fate is the number of a split."""
# Documents whose hashes are sorted in memory at once, at 24 bytes each.
PARTITION = 2_000_000
_CROWD = 32


class Fates:
    def __init__(self, shards: list[Shard], fates: list[int], scratch: Path) -> None:
        """`fates` has that of each shard's documents to begin with."""
        self._shards, self._scratch = shards, scratch
        self._bounds = bounds([shard.rows("hashes") for shard in shards]).tolist()
        # Real blocks: a map of a sparse file on a full disk kills the process.
        with (scratch / "fates").open("wb") as file:
            for shard, fate in zip(shards, fates, strict=True):
                file.write(bytes([fate]) * shard.rows("hashes"))
            file.write(bytes(1))  # an empty file cannot be mapped
        self._fates = np.memmap(scratch / "fates", np.uint8, "r+")

    def of_shards(self) -> Iterator[Array]:
        for start, stop in itertools.pairwise(self._bounds):
            yield self._fates[start:stop]

    def _having(self, fate: int) -> Iterator[tuple[Array, Array]]:
        """For each shard, the documents with this fate and their hashes."""
        for shard, fates in zip(self._shards, self.of_shards(), strict=True):
            at = np.flatnonzero(fates == fate)
            hashes = shard.array("hashes") if len(at) else np.zeros((0, 3), np.uint64)
            yield at, hashes if len(at) == len(hashes) else hashes[at]

    def follow_marks(self, fate: int, marked: list[int]) -> int:
        """Moves the documents with this fate whose records name a split. `marked` has the fate for each mark."""
        moved = 0
        for shard, fates in zip(self._shards, self.of_shards(), strict=True):
            if shard.rows(HELD_OUT) and fates[0] == fate:
                documents, marks = shard.checked(HELD_OUT).T
                fates[documents] = np.array(marked)[marks]
                moved += len(documents)
        return moved

    def dedupe(self, fate: int) -> int:
        """Keeps the first copy of each document with this fate. Returns how many were removed."""
        partitions = self._bounds[-1] // PARTITION + 1
        for start, (at, hashes) in zip(self._bounds, self._having(fate), strict=False):
            rows = np.column_stack([hashes[:, [GROUP, CONTENT]], (start + at).astype("u8")])
            for partition, own in groups(rows[:, 1] % np.uint64(partitions)):
                with (self._scratch / f"partition-{partition}").open("ab") as file:
                    file.write(rows[own].tobytes())
        removed = 0
        for path in self._scratch.glob("partition-*"):
            rows = np.fromfile(path, np.uint64).reshape(-1, 3)
            path.unlink()
            rows = rows[np.lexsort((rows[:, 0], rows[:, 1]))]
            copies = rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)]
            self._fates[copies] = REMOVED
            removed += len(copies)
        return removed

    def hold_out(self, fate: int, fraction: float, new_fate: int) -> None:
        for fates, (at, hashes) in zip(self.of_shards(), self._having(fate), strict=True):
            fates[at[is_held_out(hashes, fraction)]] = new_fate

    def return_crowds(self, fate: int, most: float, new_fate: int) -> None:
        """Gives the new fate to each group that has more than `most` documents with this one.

        Such a group is a large part of them, and so of those in some shard. Only groups like that are counted.
        """
        suspects: set[int] = set()
        for _, hashes in self._having(fate):
            found, counts = np.unique(hashes[:, GROUP], return_counts=True)
            suspects.update(found[counts * _CROWD >= len(hashes)].tolist())
        listed = np.array(sorted(suspects), np.uint64)
        totals = np.zeros(len(listed), np.int64)
        for _, hashes in self._having(fate):
            own = hashes[np.isin(hashes[:, GROUP], listed), GROUP]
            totals += np.bincount(np.searchsorted(listed, own), minlength=len(listed))
        if len(crowds := listed[totals > most]):
            for fates, (at, hashes) in zip(self.of_shards(), self._having(fate), strict=True):
                fates[at[np.isin(hashes[:, GROUP], crowds)]] = new_fate

    def cap(self, fate: int, most: int, key: int) -> int:
        """Of the documents with this fate, keeps those with the smallest keyed hashes. Returns how many went."""

        def ranks() -> Iterator[tuple[Array, Array, Array]]:
            for fates, (at, hashes) in zip(self.of_shards(), self._having(fate), strict=True):
                yield fates, at, _scramble(hashes[:, CONTENT] ^ np.uint64(key))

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
