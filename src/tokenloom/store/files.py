"""An open store on disk or behind a URL: its manifest, and the shards and arrays that it lists."""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.hashing import digest
from tokenloom.storage.location import Location
from tokenloom.store import npy
from tokenloom.store.blocks import Blocks
from tokenloom.store.checksummed_json import has_checksum, unseal
from tokenloom.store.external_tokens import ExternalTokens, read_unchanged
from tokenloom.store.manifest import (
    DOCUMENTS,
    FIRST_DOCUMENT,
    SHARD,
    TOKENS,
    TRAINED,
    Manifest,
    extents_file,
    read_manifest,
)
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import Shard, ShardInfo
from tokenloom.tokenizer import Definition


@dataclass(frozen=True, eq=False)
class StoreFiles:
    """An open manifest, and where its files are. `root` has the shards and the tokenizer; a cache shares them."""

    path: Location
    root: Location
    manifest: Manifest
    lease: object = None
    """Held only to keep the cache from removing these files."""
    reopen: Callable[[], "StoreFiles"] | None = None
    """Opens it again after it was pickled, with a new lease. None for a store that needs no cache."""
    outside: list[ExternalTokens] | None = None
    """For each shard, where its tokens are, if they lie in another tool's files."""
    stored: Manifest | None = None
    """The manifest on disk, where `manifest` leaves out what selections removed when the recipe was opened."""
    narrowed: dict[str, IndexArray] = field(default_factory=dict)
    """The extents of the splits that lost such documents."""
    definition: Definition | None = None
    """Its tokenizer with the object, where that is a user's own and the recipe gives it."""
    removed: tuple[Callable[[], Iterator[tuple[str, int, str]]], ...] = ()
    """Each lists records that a selection took out when the recipe was opened, for `left_out`."""
    _contained: set[int] = field(default_factory=set)
    """The shards whose links have been looked at."""

    @classmethod
    def open(cls, path: Location, root: Location, files: list[str] | None = None, lease: object = None) -> "StoreFiles":
        """Reads the manifest. `files` are today's names of the inputs, which may have moved since."""
        if path == root:
            root.require_inside("manifest.json")
        manifest = read_manifest(path)
        if path == root:
            tables = (extents_file(manifest, split) for split in manifest.splits)
            root.require_inside(f"tokenizers/{manifest.tokenizer.fingerprint}", *tables)
        return cls(path, root, manifest if files is None else msgspec.structs.replace(manifest, files=files), lease)

    @property
    def places(self) -> list[Location]:
        """Where it is: several places if it is joined from several stores."""
        return [self.path]

    @property
    def fetches_blocks(self) -> bool:
        """Whether any of its tokens are downloaded a block at a time, through `blocks`."""
        return not self.root.mappable

    def is_remote(self, number: int) -> bool:
        """Whether a shard's tokens are downloaded. If not, they are mapped in place."""
        return self.fetches_blocks

    def dtype_of(self, number: int) -> str:
        """The type of a shard's tokens."""
        return self.manifest.dtype

    def derives_arrays(self, number: int) -> bool:
        """Whether `shard` gives it arrays that its folder lacks."""
        return False

    def shard_path(self, number: int) -> Location:
        name = self.manifest.shards[number].name
        if number not in self._contained and self.path == self.root:
            self.root.require_inside(f"shards/{name}")
            self._contained.add(number)
        return self.root / "shards" / name

    def shard(self, number: int) -> Shard:
        """Opens a shard, and checks that it is the one that the manifest lists."""
        folder = self.shard_path(number)
        file = folder / "shard.json"
        checksum = self.manifest.shards[number].checksum
        read = functools.partial(file.read_cached, f"{checksum}.json", lambda data: has_checksum(data, checksum))
        shard = Shard(folder, *unseal(file, ShardInfo, read))
        if shard.checksum != checksum:
            raise npy.Damaged(file, "it is not the one that the manifest lists")
        return shard

    def whole_shard(self, number: int) -> Shard:
        """Opens a shard, and checks that its arrays have a row for each document that the manifest counts."""
        shard = self.shard(number)
        count = self.manifest.shards[number].documents
        shapes = {
            "hashes": ("uint64", (count, 3)),
            "origins": ("int64", (count, 3)),
            "offsets": ("int64", (count + 1,)),
        }
        for name, expected in shapes.items():
            if (info := shard.info.arrays.get(name)) is None or (info.dtype, info.shape) != expected:
                raise npy.Damaged(shard.folder, f"its {name} are not what the manifest says")
        return shard

    def array(self, number: int, name: str, dtype: str, *shape: int) -> Array:
        """An array of a shard, which must have the type and shape that follow from the manifest."""
        if name == "tokens" and self.outside is not None:
            return self.outside[number].open(dtype, *shape)
        path = self.shard_path(number) / f"{name}.npy"
        return npy.open_array(path, dtype, shape, lambda: self._listed(number, name, dtype, shape).checksum)

    def copy_tokens(self, number: int, tokens: Array, dtype: DTypeLike) -> Array:
        """A copy of some mapped tokens of a shard. Raises if they lie in another tool's file, and that has changed."""
        if self.outside is None:
            return tokens.astype(dtype)
        return read_unchanged([self.outside[number].file], lambda: tokens.astype(dtype))

    def check_sizes(self) -> None:
        """Compares the manifest's largest counts with the files, since layouts take memory and disk by those counts."""
        if self.fetches_blocks or self.outside is not None:
            return
        shards = self.manifest.shards
        number = max(range(len(shards)), key=lambda n: shards[n].documents)
        self.array(number, "offsets", "int64", shards[number].documents + 1)
        number = max(range(len(shards)), key=lambda n: shards[n].tokens)
        self.array(number, "tokens", self.manifest.dtype, shards[number].tokens)

    def blocks(self, number: int) -> Blocks:
        """The tokens of a shard that `is_remote`."""
        path = self.shard_path(number) / "tokens.npy"
        return Blocks(path, self._listed(number, "tokens", self.manifest.dtype, (self.manifest.shards[number].tokens,)))

    def _listed(self, number: int, name: str, dtype: str, shape: tuple[int, ...]) -> npy.ArrayInfo:
        """What shard.json says of an array, which must agree with the manifest."""
        info = self.shard(number).info.arrays.get(name)
        if info is None or (info.dtype, info.shape) != (dtype, shape):
            raise npy.Damaged(self.shard_path(number), f"its {name} are not what the manifest says")
        return info

    @property
    def tokenizer_path(self) -> Location:
        return self.root / "tokenizers" / self.manifest.tokenizer.fingerprint

    def token_bytes(self) -> Array:
        """For each id, the bytes of text that it stands for."""
        return npy.open_listed(self.tokenizer_path / "token_bytes.npy", self.manifest.tokenizer.token_bytes)

    def origin(self, shard: int, row: int) -> tuple[str, int]:
        """The file and the line that a document of a shard came from."""
        file, line, _ = self.shard(shard).array("origins")[row].tolist()
        return self.manifest.origin(shard, file, line)

    def identity(self, split: str) -> str:
        """A split's fingerprint stands for its tokens alone. This also stands for its other arrays, and its shards."""
        info = self.manifest.splits[split]
        checksums = [entry.checksum for entry in self.manifest.shards[slice(*info.shards)]]
        return digest(info.shards, checksums, info.extents and info.extents.checksum, info.fingerprint)

    @property
    def whole(self) -> "StoreFiles":
        """The same store with its splits as they are on disk, before any selection narrowed them."""
        return replace(self, manifest=self.stored or self.manifest, stored=None, narrowed={}, removed=())

    def table(self, split: str) -> IndexArray:
        """As `extents`, for a reader of some rows: a large table from the cache is checked as it is read."""
        return self.narrowed[split] if split in self.narrowed else self.extents(split)

    def checked_extents(self, split: str) -> Ints:
        """As `extents`, after checking a stored table against its checksum."""
        info = self.manifest.splits[split]
        if split not in self.narrowed and info.extents:
            stored = self.path / extents_file(self.whole.manifest, split)
            if problem := npy.fault(stored, info.extents):
                raise npy.Damaged(stored, problem)
        return self.extents(split)

    def extents(self, split: str) -> Ints:
        """The split's table of extents. One that takes whole shards has no stored table, so it is computed."""
        if split in self.narrowed:
            return self.narrowed[split][:]
        manifest = self.stored or self.manifest
        info = manifest.splits[split]
        if info.extents is not None:
            return npy.open_listed(self.path / extents_file(manifest, split), info.extents)
        numbers = [number for number in range(*info.shards) if manifest.shards[number].documents]
        entries = [manifest.shards[number] for number in numbers]
        extents = np.zeros((len(numbers) + 1, 7), np.int64)
        extents[:, DOCUMENTS] = bounds([entry.documents for entry in entries])
        extents[:, TOKENS] = bounds([entry.tokens for entry in entries])
        extents[:, TRAINED] = bounds([entry.trained for entry in entries])
        extents[:-1, SHARD] = numbers
        extents.flags.writeable = False  # as a map is, so that kernels are compiled once for both
        return extents

    def taken(self, split: str) -> Callable[[int], Array]:
        """A function that flags the documents which the split takes of a shard."""
        return self.taken_by(self.extents(split))

    def taken_by(self, extents: Ints) -> Callable[[int], Array]:
        """As `taken`, for any table of extents whose shards rise."""

        def flags(number: int) -> Array:
            first, stop = (bisect.bisect_left(extents[:-1, SHARD], shard) for shard in (number, number + 1))
            starts = extents[first:stop, FIRST_DOCUMENT]
            count = self.manifest.shards[number].documents
            stops = starts + np.diff(extents[first : stop + 1, DOCUMENTS])
            if len(starts) and not 0 <= min(starts.min(), stops.min()) <= max(starts.max(), stops.max()) <= count:
                raise npy.Damaged(self.path, "its extents lead outside its shards")
            # Mark +1 where an extent starts and -1 where it stops, so that the running sum is 1 inside.
            steps = np.zeros(count + 1, np.int8)
            steps[starts] += 1
            steps[stops] -= 1
            return np.cumsum(steps[:-1], dtype=np.int8) > 0

        return flags

    def left_out(self, name: str = "left_out") -> Iterator[tuple[str, int, str]]:
        """(file, line, why) of each record that was bad or gave no document; under "changed", was kept in part."""
        for number, entry in enumerate(self.manifest.shards):
            for file, line, why in self.shard(number).left_out(name):
                if not 0 <= entry.file + file < len(self.manifest.files):
                    raise npy.Damaged(self.shard_path(number), "it names a file that the manifest lacks")
                yield *self.manifest.origin(number, file, line), why
        for listed in self.removed if name == "left_out" else ():
            yield from listed()
