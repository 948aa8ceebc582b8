"""exclude on a source: removes the documents that a list names by file and line."""

import weakref
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xxhash

from tokenloom.recipe.exclude_keys import ExcludeKeys
from tokenloom.select.fates import Candidates
from tokenloom.select.named_documents import Named, named_documents
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.files import StoreFiles

_WHY = "exclude names it."


class Exclude(Selection):
    """Acts on every split. Sources with the same `exclude` share it: an entry has to match in only one of them."""

    key = "exclude"
    cause = "excluded"
    counts = ("excluded",)
    key_groups = (ExcludeKeys,)

    def __init__(self) -> None:
        self._found: weakref.WeakKeyDictionary[StoreFiles, dict[str, Named]] = weakref.WeakKeyDictionary()
        """What the lists named when each store was opened, so that one opening reads them once."""

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return names if ExcludeKeys.read(scope.source).exclude else []

    def settings(self, scope: Scope, split: str) -> list[tuple[int, str]]:
        """The documents themselves, so that neither the list's path nor its spelling counts."""
        return [(shard, xxhash.xxh3_128_hexdigest(rows.data)) for shard, rows in self._named(scope).items()]

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        named = self._named(scope)
        for part in candidates:
            if part.number in named:
                candidates.take_out(part.ids[np.isin(part.rows, named[part.number])])

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        return _WHY

    def listed(self, scope: Scope, narrowed: StoreFiles) -> StoreFiles:
        before = scope.stores[scope.name]
        named = self._named(scope)

        def removed() -> Iterator[tuple[str, int, str]]:
            taken = [before.taken(split) for split in before.manifest.splits]
            for number, rows in named.items():
                was_taken = np.logical_or.reduce([flags(number)[rows] for flags in taken])
                origins = before.shard(number).checked("origins")[rows[was_taken], :2]
                for file, line in dict.fromkeys(map(tuple, origins.tolist())):
                    yield *before.manifest.origin(number, file, line), _WHY

        return replace(narrowed, removed=(*narrowed.removed, removed))

    def remedy(self, scope: Scope) -> str:
        return "exclude names them all. Shorten it, or remove the source."

    def _named(self, scope: Scope) -> Named:
        if scope.name not in self._found.get(scope.stores[scope.name], {}):
            items = ExcludeKeys.read(scope.source).exclude
            sources = scope.recipe.sources
            sharing = {
                name: one for name, one in scope.stores.items() if ExcludeKeys.read(sources[name]).exclude == items
            }
            for name, named in named_documents(items, scope.recipe, sharing, f'Source "{scope.name}": exclude').items():
                self._found.setdefault(sharing[name], {})[name] = named
        return self._found[scope.stores[scope.name]][scope.name]
