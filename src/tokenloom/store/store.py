"""A store: the documents of one split of one source, in order."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.errors import TokenloomError
from tokenloom.splits import train_first
from tokenloom.store import npy
from tokenloom.store.blocks import Blocks
from tokenloom.store.cache import Cache
from tokenloom.store.contained import require_inside
from tokenloom.store.lease import Lease
from tokenloom.store.manifest import DOCUMENTS, SHARD, TOKENS, TRAINED, Manifest, extents_file, read_manifest
from tokenloom.store.outside import Outside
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

    def array(self, number: int, name: str, dtype: str, *shape: int) -> Array:
        """An array of a shard, which must have the type and shape that follow from the manifest."""
        if name == "tokens" and self.outside is not None:
            return self.outside[number].open(dtype, *shape)
        path = self.shard_path(number) / f"{name}.npy"
        if isinstance(path, Url):
            return npy.open_listed(path, self._listed(number, name, dtype, shape))
        return npy.open_array(path, dtype, shape)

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
        return self._lookup.tokens_of(int(shard[0]))[offset[0] : offset[0] + lengths[0]].astype(np.int64)

    def __iter__(self) -> Iterator[Ints]:
        for first in range(0, len(self), 4096):
            starts, lengths = self._lookup.spans(np.arange(first, min(first + 4096, len(self))))
            shards, offsets, _ = self._lookup.place(starts)
            for shard, offset, length in zip(shards.tolist(), offsets.tolist(), lengths.tolist(), strict=True):
                yield self._lookup.tokens_of(shard)[offset : offset + length].astype(np.int64)

    def __repr__(self) -> str:
        return f"<Store {self._split}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        folder = self._folder
        return _reopen, (folder.path, folder.root, folder.manifest.files, self._split, folder.outside)

    @property
    def num_tokens(self) -> int:
        return self._info.tokens

    @property
    def bytes_per_token(self) -> float:
        """UTF-8 bytes of the text for each token, BOS and EOS included. 0 for other tools' token files."""
        return self._info.bytes / self._info.tokens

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

        folder, info = self._folder, self._info
        folder.check_sizes()
        if info.extents is not None:
            path = folder.path / extents_file(folder.manifest, self._split)
            return Lookup(folder, npy.open_listed(path, info.extents), info)
        numbers = [number for number in range(*info.shards) if folder.manifest.shards[number].documents]
        entries = [folder.manifest.shards[number] for number in numbers]
        extents = np.zeros((len(numbers) + 1, 7), np.int64)
        extents[:, DOCUMENTS] = bounds([entry.documents for entry in entries])
        extents[:, TOKENS] = bounds([entry.tokens for entry in entries])
        extents[:, TRAINED] = bounds([entry.trained for entry in entries])
        extents[:-1, SHARD] = numbers
        extents.flags.writeable = False  # as a map is, so that kernels are compiled once for both
        return Lookup(folder, extents, info)


def _reopen(path: Place, root: Place, files: list[str], split: str, outside: list[Outside] | None = None) -> Store:
    if not isinstance(root, Url) and path == (cache := Cache(root)).store(path.name):
        return Store(replace(Folder.cached(cache, path.name, files, Lease(cache)), outside=outside), split)
    return Store(Folder.open(path, root, files), split)
