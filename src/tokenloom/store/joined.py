"""Several stores read as one. Their shards are numbered one store after another, and stay where they are."""

import bisect
import functools
from dataclasses import dataclass

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.hashing import digest
from tokenloom.storage.location import Location
from tokenloom.store import npy
from tokenloom.store.blocks import Blocks
from tokenloom.store.files import StoreFiles
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import TEXT_BYTES, Shard


@dataclass(frozen=True)
class _WithTextBytes(Shard):
    """A shard that has no array of text bytes, among others that do. It derives one from its origins."""

    def array(self, name: str) -> Array:
        if name != TEXT_BYTES:
            return super().array(name)
        sizes = super().checked("origins")[:, 2]
        return np.full_like(sizes, -1) if "mask" in self.info.arrays else sizes

    def checked(self, name: str) -> Array:
        return self.array(name) if name == TEXT_BYTES else super().checked(name)


def first_filled_shard(files: StoreFiles) -> Shard:
    """The first shard with a document, which has all the arrays that the store's kind writes."""
    return files.shard(next(number for number, entry in enumerate(files.manifest.shards) if entry.documents))


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedFiles(StoreFiles):
    """Its manifest is only in memory. `path` and `root` are those of the part whose tokenizer it has."""

    parts: list[StoreFiles]
    tables: dict[str, IndexArray]
    """The extents of each split."""

    @functools.cached_property
    def _first_shards(self) -> list[int]:
        return bounds([len(part.manifest.shards) for part in self.parts]).tolist()

    def _home(self, number: int) -> tuple[StoreFiles, int]:
        """The part that has a shard, and the shard's number there."""
        at = bisect.bisect_right(self._first_shards, number) - 1
        return self.parts[at], number - self._first_shards[at]

    @functools.cached_property
    def _lacking_text_bytes(self) -> list[StoreFiles]:
        """The parts without an array of text bytes, if others have one."""
        lacking = [part for part in self.parts if TEXT_BYTES not in first_filled_shard(part).info.arrays]
        return lacking if len(lacking) < len(self.parts) else []

    @property
    def places(self) -> list[Location]:
        return [part.path for part in self.parts]

    @property
    def fetches_blocks(self) -> bool:
        return any(part.fetches_blocks for part in self.parts)

    def is_remote(self, number: int) -> bool:
        return self._home(number)[0].fetches_blocks

    def dtype_of(self, number: int) -> str:
        return self._home(number)[0].manifest.dtype

    def derives_arrays(self, number: int) -> bool:
        return self._home(number)[0] in self._lacking_text_bytes

    def shard_path(self, number: int) -> Location:
        part, own = self._home(number)
        return part.shard_path(own)

    def shard(self, number: int) -> Shard:
        shard = super().shard(number)
        if not self.derives_arrays(number):
            return shard
        derived = {TEXT_BYTES: npy.ArrayInfo("int64", (shard.rows("hashes"),), "")}
        info = msgspec.structs.replace(shard.info, arrays=shard.info.arrays | derived)
        return _WithTextBytes(shard.folder, info, shard.checksum)

    def array(self, number: int, name: str, dtype: str, *shape: int) -> Array:
        """Tokens have the type of their own part, which may be narrower than `dtype`."""
        part, own = self._home(number)
        return part.array(own, name, part.manifest.dtype if name == "tokens" else dtype, *shape)

    def check_sizes(self) -> None:
        for part in self.parts:
            part.check_sizes()

    def blocks(self, number: int) -> Blocks:
        part, own = self._home(number)
        return part.blocks(own)

    def identity(self, split: str) -> str:
        parts = [part.identity(split) for part in self.parts if split in part.manifest.splits]
        return digest(super().identity(split), parts)

    def table(self, split: str) -> IndexArray:
        return self.narrowed[split] if split in self.narrowed else self.tables[split]

    def extents(self, split: str) -> Ints:
        return self.table(split)[:]
