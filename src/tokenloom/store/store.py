"""A store: the documents of one split of one source, in order."""

import bisect
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.errors import TokenloomError
from tokenloom.splits import train_first
from tokenloom.store import npy
from tokenloom.store.blocks import Blocks
from tokenloom.store.cache import Cache
from tokenloom.store.contained import require_inside
from tokenloom.store.lease import Lease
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
from tokenloom.store.outside import Outside, read_unchanged
from tokenloom.store.paged import IndexArray
from tokenloom.store.publish import published
from tokenloom.store.remote import Place, Url
from tokenloom.store.sealed import unseal
from tokenloom.store.shard import Shard, ShardInfo

if TYPE_CHECKING:
    from tokenloom.store.lookup import Lookup


@dataclass(frozen=True, eq=False)
class Folder:
    """An open manifest, and where its files are. `root` has the shards and the tokenizer; a cache shares them."""

    path: Place
    root: Place
    manifest: Manifest
    lease: object = None
    """Held only to keep the cache from removing these files."""
    outside: list[Outside] | None = None
    """For each shard, where its tokens are, if they lie in another tool's files."""
    stored: Manifest | None = None
    """The manifest on disk, where `manifest` leaves out copies of held-out documents."""
    narrowed: dict[str, IndexArray] = field(default_factory=dict)
    """The extents of the splits that lost such copies."""
    _contained: set[int] = field(default_factory=set)
    """The shards whose links have been looked at."""

    @classmethod
    def open(cls, path: Place, root: Place, files: list[str] | None = None, lease: object = None) -> "Folder":
        """`files` are today's names of the inputs, which may have moved since the store was made."""
        if path == root:
            require_inside(root, "manifest.json")
        manifest = read_manifest(path)
        if path == root:
            tables = (extents_file(manifest, split) for split in manifest.splits)
            require_inside(root, f"tokenizers/{manifest.tokenizer.fingerprint}", *tables)
        return cls(path, root, manifest if files is None else msgspec.structs.replace(manifest, files=files), lease)

    @classmethod
    def cached(cls, cache: Cache, key: str, files: list[str], lease: Lease) -> "Folder":
        """Opens, and leases, the store that a pickle refers to."""
        lease.add([key])
        if not published(cache.store(key)):
            raise TokenloomError(
                f"{cache.store(key)}: this store was in the cache when it was pickled, and is not there now. Make the "
                "loader or store from its recipe here."
            )
        folder = cls.open(cache.store(key), cache.shared, files, lease)
        lease.add(split.fingerprint for split in folder.manifest.splits.values())
        return folder

    def shard_path(self, number: int) -> Place:
        name = self.manifest.shards[number].name
        if number not in self._contained and self.path == self.root:
            require_inside(self.root, f"shards/{name}")
            self._contained.add(number)
        return self.root / "shards" / name

    def shard(self, number: int) -> Shard:
        """A remote shard's description is fetched once by each machine."""
        path, checksum = self.shard_path(number), self.manifest.shards[number].checksum
        if isinstance(path, Url):
            kept = f"{checksum}.json"
            with contextlib.suppress(FileNotFoundError, npy.Damaged):
                file = path.downloads.file(kept, lambda: [(path / "shard.json").read_bytes()])
                if (shard := Shard(path, *unseal(file, ShardInfo))).checksum == checksum:
                    return shard
            path.downloads.discard(kept)
        if (shard := Shard.open(path)).checksum != checksum:
            raise npy.Damaged(path / "shard.json", "it is not the one that the manifest lists")
        return shard

    def whole_shard(self, number: int) -> Shard:
        """For work on all of its documents at once: its arrays must have a row for each that the manifest counts."""
        shard, count = self.shard(number), self.manifest.shards[number].documents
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
        if isinstance(path, Url):
            return npy.open_listed(path, self._listed(number, name, dtype, shape))
        return npy.open_array(path, dtype, shape)

    def copy_tokens(self, number: int, tokens: Array, dtype: DTypeLike) -> Array:
        """A copy of some mapped tokens of a shard. Raises if they lie in another tool's file, and that has changed."""
        if self.outside is None:
            return tokens.astype(dtype)
        return read_unchanged([self.outside[number].file], lambda: tokens.astype(dtype))

    def check_sizes(self) -> None:
        """Layouts take memory and disk by the manifest's counts, so the largest of those are compared with files."""
        if isinstance(self.root, Url) or self.outside is not None:
            return
        shards = self.manifest.shards
        number = max(range(len(shards)), key=lambda n: shards[n].documents)
        self.array(number, "offsets", "int64", shards[number].documents + 1)
        number = max(range(len(shards)), key=lambda n: shards[n].tokens)
        self.array(number, "tokens", self.manifest.dtype, shards[number].tokens)

    def blocks(self, number: int) -> Blocks:
        path = self.shard_path(number) / "tokens.npy"
        assert isinstance(path, Url)
        return Blocks(path, self._listed(number, "tokens", self.manifest.dtype, (self.manifest.shards[number].tokens,)))

    def _listed(self, number: int, name: str, dtype: str, shape: tuple[int, ...]) -> npy.ArrayInfo:
        info = self.shard(number).info.arrays.get(name)
        if info is None or (info.dtype, info.shape) != (dtype, shape):
            raise npy.Damaged(self.shard_path(number), f"its {name} are not what the manifest says")
        return info

    @property
    def tokenizer_path(self) -> Place:
        return self.root / "tokenizers" / self.manifest.tokenizer.fingerprint

    def token_bytes(self) -> Array:
        """For each id, the bytes of text that it stands for."""
        return npy.open_listed(self.tokenizer_path / "token_bytes.npy", self.manifest.tokenizer.token_bytes)

    @property
    def whole(self) -> "Folder":
        """With the splits as they are stored."""
        return replace(self, manifest=self.stored or self.manifest, stored=None, narrowed={})

    def extents(self, split: str) -> Ints:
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
        extents = self.extents(split)

        def flags(number: int) -> Array:
            first, stop = (bisect.bisect_left(extents[:-1, SHARD], shard) for shard in (number, number + 1))
            starts, count = extents[first:stop, FIRST_DOCUMENT], self.manifest.shards[number].documents
            stops = starts + np.diff(extents[first : stop + 1, DOCUMENTS])
            if len(starts) and not 0 <= min(starts.min(), stops.min()) <= max(starts.max(), stops.max()) <= count:
                raise npy.Damaged(self.path, "its extents lead outside its shards")
            steps = np.zeros(count + 1, np.int8)
            steps[starts] += 1
            steps[stops] -= 1
            return np.cumsum(steps[:-1], dtype=np.int8) > 0

        return flags

    def stores(self) -> dict[str, "Store"]:
        return {split: Store(self, split) for split in train_first(self.manifest.splits)}

    def left_out(self, name: str = "left_out") -> Iterator[tuple[str, int, str]]:
        """(file, line, why) of each record that was bad or gave no document; under "changed", was kept in part."""
        for number, entry in enumerate(self.manifest.shards):
            for file, line, why in self.shard(number).left_out(name):
                if not 0 <= entry.file + file < len(self.manifest.files):
                    raise npy.Damaged(self.shard_path(number), "it names a file that the manifest lacks")
                yield self.manifest.files[entry.file + file], entry.line + line, why


class Store:
    """The tokenized documents of one split of one source. `store[i]` is the token ids of one, as int64."""

    def __init__(self, folder: Folder, split: str) -> None:
        self._folder, self._split = folder, split
        self._info = folder.manifest.splits[split]

    def __len__(self) -> int:
        return self._info.documents

    def __getitem__(self, document: int) -> Ints:
        starts, lengths = self._lookup.spans(self._one(document))
        shard, offset, _ = self._lookup.place(starts)
        return self._lookup.read(int(shard[0]), offset[0], offset[0] + lengths[0], np.int64)

    def __iter__(self) -> Iterator[Ints]:
        for first in range(0, len(self), 4096):
            starts, lengths = self._lookup.spans(np.arange(first, min(first + 4096, len(self))))
            shards, offsets, _ = self._lookup.place(starts)
            for shard, offset, length in zip(shards.tolist(), offsets.tolist(), lengths.tolist(), strict=True):
                yield self._lookup.read(shard, offset, offset + length, np.int64)

    def __repr__(self) -> str:
        return f"<Store {self._split}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        folder = self._folder
        narrowed = (folder.manifest, np.array(folder.extents(self._split))) if folder.stored else None
        return _reopen, (folder.path, folder.root, folder.manifest.files, self._split, folder.outside, narrowed)

    @property
    def num_tokens(self) -> int:
        return self._info.tokens

    @property
    def bytes_per_token(self) -> float | None:
        """UTF-8 bytes of the text for each token, BOS and EOS included. None for token files without a tokenizer."""
        return self._info.bytes / self._info.tokens if self._info.bytes else None

    @property
    def fingerprint(self) -> str:
        """Stands for the tokens and masks of the documents in their order, however they were stored."""
        return self._info.fingerprint

    @property
    def counts(self) -> dict[str, int]:
        """Over all splits of the source: the records read, and those left out for each reason."""
        return dict(self._folder.manifest.counts)

    def left_out(self) -> Iterator[tuple[str, int, str]]:
        """Over all splits of the source: (file, line, why) of each record that was bad or gave no document."""
        return self._folder.left_out()

    def origin(self, document: int) -> tuple[str, int]:
        """The file that a document came from, and the line on which its record starts."""
        return self._origins(self._one(document))[0]

    def _one(self, document: int) -> Ints:
        document = operator.index(document)
        if not -len(self) <= document < len(self):
            raise IndexError(f"document {document} is not among the {len(self):,} of this store")
        return np.array([document % len(self)])

    def _origins(self, documents: Ints) -> list[tuple[str, int]]:
        manifest = self._folder.manifest
        shards, rows = self._lookup.home(documents)
        found = np.empty((len(documents), 2), np.int64)
        for number, at in groups(shards):
            entry, path = manifest.shards[number], self._folder.shard_path(number) / "origins.npy"
            origins = self._folder.array(number, "origins", "int64", entry.documents, 3)
            found[at] = origins[rows[at], :2] + np.array([entry.file, entry.line])
            if not 0 <= found[at, 0].min() <= found[at, 0].max() < len(manifest.files):
                raise npy.Damaged(path, "it names a file that the manifest lacks")
        return [(manifest.files[file], line) for file, line in found.tolist()]

    @functools.cached_property
    def _lookup(self) -> "Lookup":
        from tokenloom.store.lookup import Lookup  # brings numba, which preparing does not need

        self._folder.check_sizes()
        narrowed = self._folder.narrowed.get(self._split)
        return Lookup(self._folder, self._folder.extents(self._split) if narrowed is None else narrowed, self._info)


def _reopen(
    path: Place,
    root: Place,
    files: list[str],
    split: str,
    outside: list[Outside] | None = None,
    narrowed: tuple[Manifest, Ints] | None = None,
) -> Store:
    if not isinstance(root, Url) and path == (cache := Cache(root)).store(path.name):
        folder = replace(Folder.cached(cache, path.name, files, Lease(cache)), outside=outside)
    else:
        folder = Folder.open(path, root, files)
    if narrowed:
        narrowed[1].flags.writeable = False
        folder = replace(folder, manifest=narrowed[0], stored=folder.manifest, narrowed={split: narrowed[1]})
    return Store(folder, split)
