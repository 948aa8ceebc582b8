"""sample and max_validation: each keeps a fixed number of a split's documents, those with the smallest keyed hashes."""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, scramble
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key
from tokenloom.select.fates import Candidates
from tokenloom.select.holdout import is_held_out
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.shard import CONTENT


class Sample(Selection):
    """Caps train. The seed decides which documents stay."""

    key = "sample"
    cause = "not_sampled"
    counts = ("not_sampled",)
    stored = True

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return ["train"] if scope.source.sample else []

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        keep_smallest(candidates, scope.source.sample or 0, key(scope.recipe.seed, "sample"))

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str | None:
        files = scope.stores[scope.name].whole
        if split != "train":
            return None
        validation = files.manifest.splits.get("validation")
        if validation and shard in range(*validation.shards) and files.manifest.counts.get(MaxValidation.counts[0]):
            keys = scope.source.holdout_keys
            if not keys.fraction or keys.by:  # a store does not say at which hash its holdout ends
                return "sample or max_validation did not choose it."
            if is_held_out(files.shard(shard).array("hashes")[row], keys.fraction):
                return None
        return "sample did not choose it."


class MaxValidation(Selection):
    """Caps validation, whatever the seed."""

    key = "max_validation"
    cause = "over_max_validation"
    counts = ("over_max_validation",)
    stored = True

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        if scope.source.max_validation and "validation" not in names:
            raise TokenloomError(
                f'Source "{scope.name}": max_validation caps validation, and there is no such split. '
                "Set holdout, or remove it."
            )
        return ["validation"] if scope.source.max_validation else []

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        keep_smallest(candidates, scope.source.max_validation or 0, key("max_validation"))

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str | None:
        return "It is held out, and max_validation did not choose it." if split == "validation" else None


def keep_smallest(candidates: Candidates, most: int, salt: int) -> None:
    """Takes out all but `most`. Of documents with equal hashes the first stay."""

    def ranks() -> Iterator[tuple[Ints, Array]]:
        return ((part.ids, scramble(part.hashes[:, CONTENT] ^ np.uint64(salt))) for part in candidates)

    # 1. The top 16 bits narrow the threshold down to one bin.
    histogram = np.zeros(1 << 16, np.int64)
    for _, rank in ranks():
        histogram += np.bincount((rank >> 48).astype(np.int64), minlength=1 << 16)
    before = bounds(histogram)
    if before[-1] <= most:
        return
    edge = int(np.searchsorted(before, most, "right")) - 1
    # 2. That bin is small enough to sort, which gives the threshold, and how many that equal it may stay.
    near = np.sort(np.concatenate([rank[rank >> 48 == edge] for _, rank in ranks()]))
    threshold = near[most - before[edge]]
    ties = most - int(before[edge]) - int(np.searchsorted(near, threshold))
    # 3. The rest go.
    for ids, rank in ranks():
        equal = ids[rank == threshold]
        candidates.take_out(ids[rank > threshold])
        candidates.take_out(equal[ties:])
        ties = max(0, ties - len(equal))
