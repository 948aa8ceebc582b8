"""holdout: moves a fraction of the training documents to validation, by a hash of their text."""

from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array
from tokenloom.select.fates import Candidates
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.shard import GROUP, HELD_OUT

# A group counts as crowded in a shard if it has this part of the shard's held-out documents.
_CROWDED = 1 / 32
_FEW = 20


def is_held_out(hashes: Array, fraction: float) -> Array:
    return hashes[..., GROUP] < np.uint64(int(Fraction(str(fraction)) * (1 << 64)))


class Holdout(Selection):
    """Documents of one group, such as the answers to one prompt, stay in one split."""

    key = "holdout"
    cause = "held_out"
    stored = True
    moves_to = "validation"

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return ["train"] if scope.source.holdout else []

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        fraction = scope.source.holdout
        crowds = np.zeros(0, np.uint64)
        if scope.kind.ungrouping_key(scope.source) and not any(part.shard.rows(HELD_OUT) for part in candidates):
            # One prompt may have more documents than the whole holdout is meant to. It then stays in train.
            documents = sum(len(part.ids) for part in candidates)
            crowds = _crowds(candidates, fraction, max(_FEW, fraction * documents))
        for part in candidates:
            chosen = is_held_out(part.hashes, fraction)
            if len(crowds):
                chosen &= ~np.isin(part.hashes[:, GROUP], crowds)
            candidates.take_out(part.ids[chosen])

    def why(self, scope: Scope, split: str, shard: int, row: int) -> None:
        """What it takes out is in another split."""


def _crowds(candidates: Candidates, fraction: float, most: float) -> Array:
    """The held-out groups that have more than `most` documents.

    Such a group is a large part of all that is held out, and so of that in some shard. Only those are counted.
    """

    def held_out_groups(hashes: Array) -> Array:
        return hashes[is_held_out(hashes, fraction), GROUP]

    suspects: set[int] = set()
    for part in candidates:
        found, counts = np.unique(held_out_groups(part.hashes), return_counts=True)
        suspects.update(found[counts >= _CROWDED * counts.sum()].tolist())
    listed = np.array(sorted(suspects), np.uint64)
    totals = np.zeros(len(listed), np.int64)
    for part in candidates:
        own = part.hashes[np.isin(part.hashes[:, GROUP], listed), GROUP]
        totals += np.bincount(np.searchsorted(listed, own), minlength=len(listed))
    return listed[totals > most]
