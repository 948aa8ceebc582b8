"""Where the tables of one store lie in the cache: among its indexes, which are verified, leased and pruned with it."""

import contextlib
from dataclasses import dataclass

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.store import npy
from tokenloom.store.cache import Allocate, Build, Cache
from tokenloom.store.manifest import Manifest
from tokenloom.store.sealed import unseal


@dataclass(frozen=True)
class Shelf:
    cache: Cache
    manifest: Manifest

    @property
    def _owner(self) -> str:
        return self.manifest.splits[min(self.manifest.splits)].fingerprint

    def own(self, what: object, build: Build) -> dict[str, Array]:
        """A table that follows from the store's shards and `what`."""
        content = [self.manifest.tokenizer.fingerprint, [shard.checksum for shard in self.manifest.shards]]
        return self.cache.index(self._owner, [content, what], build)

    def shared(self, what: object, build: Build) -> dict[str, Array]:
        """A costly table that follows from `what` alone. Where another store has it, it is copied from there."""

        def copy_or_build(allocate: Allocate) -> dict[str, Array]:
            for folder in sorted(self.cache.root.glob(f"indexes/*-{digest(what)}")):
                with contextlib.suppress(TokenloomError, OSError):  # damaged, or being pruned
                    listed, _ = unseal(folder / "index.json", dict[str, npy.ArrayInfo])
                    files = {key: (folder / f"{key}.npy", info) for key, info in listed.items()}
                    if not any(npy.fault(*file) for file in files.values()):
                        return {key: npy.open_array(path, i.dtype, i.shape) for key, (path, i) in files.items()}
            return build(allocate)

        return self.cache.index(self._owner, what, copy_or_build)
