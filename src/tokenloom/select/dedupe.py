"""dedupe: keeps the first copy of each document in each split."""

import numpy as np

from tokenloom.arrays import groups
from tokenloom.select.fates import Candidates
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.shard import CONTENT, GROUP

# Documents whose hashes are sorted in memory at once, at 24 bytes each.
PARTITION = 2_000_000


class Dedupe(Selection):
    """Copies are documents with the same two hashes of their text."""

    key = "dedupe"
    cause = "duplicate"
    counts = ("duplicates",)
    stored = True

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return names if "dedupe" in scope.source.given_at("select") else []

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        assert scope.scratch is not None
        # 1. Deal the hashes into files, so that copies land in the same one.
        partitions = candidates.at_most // PARTITION + 1
        for part in candidates:
            rows = np.column_stack([part.hashes[:, [GROUP, CONTENT]], part.ids.astype(np.uint64)])
            for partition, own in groups(rows[:, 1] % np.uint64(partitions)):
                with (scope.scratch / f"partition-{partition}").open("ab") as file:
                    file.write(rows[own].tobytes())
        # 2. Sort each file. The sort is stable, so the first of equal neighbours is the first copy.
        for path in scope.scratch.glob("partition-*"):
            rows = np.fromfile(path, np.uint64).reshape(-1, 3)
            path.unlink()
            rows = rows[np.lexsort((rows[:, 0], rows[:, 1]))]
            candidates.take_out(rows[1:, 2][(rows[1:, :2] == rows[:-1, :2]).all(axis=1)])

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str | None:
        files = scope.stores[scope.name]
        hashes = files.shard(shard).array("hashes")[row]
        for number in range(files.whole.manifest.splits[split].shards[0], shard + 1):
            earlier = files.shard(number).array("hashes")[: row if number == shard else None]
            copies = np.flatnonzero((earlier[:, GROUP] == hashes[GROUP]) & (earlier[:, CONTENT] == hashes[CONTENT]))
            if len(copies):
                return "dedupe keeps the copy at {}:{}.".format(*files.origin(number, int(copies[0])))
        return None
