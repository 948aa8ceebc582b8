"""Caches a store's choice tables among its indexes, which are verified, leased and pruned with it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from tokenloom.arrays import Array
from tokenloom.cache.cache import Allocate, Build, Cache
from tokenloom.cache.index import check_index
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.store.manifest import Manifest
from tokenloom.store.paged import IndexArray


@dataclass(frozen=True)
class TableCache:
    """Loads a store's tables from the cache, and builds those that are missing."""

    cache: Cache
    manifest: Manifest

    @property
    def _owner(self) -> str:
        return self.manifest.splits[min(self.manifest.splits)].fingerprint

    def own(self, what: object, build: Build) -> Mapping[str, IndexArray]:
        """A table that follows from the store's shards and `what`."""
        content = [self.manifest.tokenizer.fingerprint, [shard.checksum for shard in self.manifest.shards]]
        return self.cache.index(self._owner, [content, what], build)

    def shared(self, what: object, build: Build) -> Mapping[str, IndexArray]:
        """A costly table that follows from `what` alone. Where another store has it, it is copied from there."""

        def copy_or_build(allocate: Allocate) -> dict[str, Array]:
            for folder in sorted(self.cache.root.glob(f"indexes/*-{digest(what)}")):
                with contextlib.suppress(TokenloomError, OSError):  # damaged, or being pruned
                    return check_index(folder)
            return build(allocate)

        return self.cache.index(self._owner, what, copy_or_build)
