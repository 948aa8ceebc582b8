"""holdout: moves some training documents to validation, by a hash of their text or of a field."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.kinds.table import PLAIN
from tokenloom.select.fates import Candidates, ShardCandidates
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.shard import GROUP, HELD_OUT, HOLDOUT_KEYS

# A group counts as crowded in a shard if it has this part of the shard's held-out documents.
_CROWDED = 1 / 32
_FEW = 20


def is_held_out(hashes: Array, fraction: float) -> Array:
    return hashes[..., GROUP] < _limit(fraction)


def _limit(fraction: float) -> np.uint64:
    return np.uint64(int(Fraction(str(fraction)) * (1 << 64)))


def _limit_for_count(candidates: Candidates, groups_of: Callable[[ShardCandidates], Array], count: int) -> np.uint64:
    """Below it lie as many whole groups as fit into `count` documents, and at least one group."""
    smallest = np.zeros(0, np.uint64)
    for part in candidates:
        smallest = np.concatenate([smallest, groups_of(part)])
        if len(smallest) > count:
            smallest = np.partition(smallest, count)[: count + 1]
    return max(smallest.max(), smallest.min() + np.uint64(1))


class Holdout(Selection):
    """Documents of one group, such as the answers to one prompt, stay in one split."""

    key = "holdout"
    cause = "held_out"
    stored = True
    moves_to = "validation"

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return ["train"] if scope.source.holdout else []

    def is_local(self, scope: Scope) -> bool:
        keys = scope.source.holdout_keys
        return bool(keys.fraction and (keys.by or not scope.kind.ungrouping_key(scope.source)))

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        if scope.is_one_text:
            (part,) = candidates
            candidates.take_out(part.ids[1:])
            return
        keys = scope.source.holdout_keys

        def groups_of(part: ShardCandidates) -> Array:
            return part.hashes[:, GROUP] if keys.by is None else part.column(HOLDOUT_KEYS)

        documents = sum(len(part.ids) for part in candidates)
        if keys.count and keys.count >= documents:
            is_text = documents == 1 and scope.kind is PLAIN
            remedy = "To hold out the end of one text, give a fraction: 0.1." if is_text else "Lower it, or add data."
            raise TokenloomError(
                f'Source "{scope.name}": holdout: {keys.count:,} would leave none of its {documents:,} documents to '
                f"train on. {remedy}"
            )
        # 1. Find the hash below which a group is held out.
        limit = _limit_for_count(candidates, groups_of, keys.count) if keys.count else _limit(keys.fraction or 0)
        # 2. One prompt may have more documents than the whole holdout is meant to. It then stays in train.
        crowds = np.zeros(0, np.uint64)
        by_prompt = keys.by is None and scope.kind.ungrouping_key(scope.source)
        if by_prompt and keys.fraction and not any(part.shard.rows(HELD_OUT) for part in candidates):
            crowds = _crowds(candidates, keys.fraction, max(_FEW, keys.fraction * documents))
        for part in candidates:
            chosen = groups_of(part) < limit
            if len(crowds):
                chosen &= ~np.isin(groups_of(part), crowds)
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
