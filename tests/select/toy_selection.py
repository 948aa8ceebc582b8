"""A whole selection in one module: `not_longer_than: SOURCE` leaves out what is longer than all that source has."""

import numpy as np

from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.select.selection import Selection


class NotLongerKeys(KeyGroup):
    stage = "rows"

    not_longer_than: str | None = None


class NotLonger(Selection):
    key, cause, counts, key_groups = "not_longer_than", "longer", ("longer",), (NotLongerKeys,)

    def _other(self, scope):
        return scope.stores[NotLongerKeys.read(scope.source).not_longer_than]

    def splits(self, scope, names):
        return names if scope.source.wrote(self.key) else []

    def settings(self, scope, split):
        return self._other(scope).identity("train")

    def choose(self, scope, candidates):
        other = self._other(scope)
        longest = max(np.diff(other.shard(n).array("offsets")).max() for n in range(len(other.manifest.shards)))
        for part in candidates:
            candidates.take_out(part.ids[part.lengths > longest])

    def why(self, scope, split, shard, row):
        return "It is longer than the other source's longest."
