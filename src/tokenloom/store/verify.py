"""Reads every byte of a store and lists what is damaged.

Each part has checksums of its own, so a damaged manifest hides nothing else.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import xxhash

from tokenloom.storage.location import Location
from tokenloom.store import npy
from tokenloom.store.checksummed_json import unseal
from tokenloom.store.manifest import Manifest, TokenizerInfo, extents_file, read_manifest
from tokenloom.store.shard import Shard

Part = Literal["manifest", "extents", "shard", "tokenizer", "index", "tokens"]
T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    """One damaged file."""

    part: Part
    folder: Location
    """The published folder that has it: a store, a shard, a tokenizer or an index."""
    file: str
    problem: str


@dataclass
class Verifier:
    """Checks folders, and collects their faults and the totals of what it has read."""

    advance: Callable[[int], None] = lambda size: None
    """Is told the size of each file that was read."""
    faults: list[Fault] = field(default_factory=list)
    files: int = 0
    bytes: int = 0

    def store(
        self, path: Location, root: Location, shards: Callable[[], Iterable[Location]], tokenizers: Iterable[Location]
    ) -> Manifest | None:
        """Checks a store. `shards` and `tokenizers` are the folders to read if its manifest is damaged."""
        manifest = self._read("manifest", path, "manifest.json", lambda: read_manifest(path))
        if manifest is None:
            self.parts(shards(), tokenizers)
            return None
        for name, split in manifest.splits.items():
            if split.extents is not None:
                self._array("extents", path, extents_file(manifest, name), split.extents)
        for name, checksum in {entry.name: entry.checksum for entry in manifest.shards}.items():
            self._shard(root / "shards" / name, checksum)
        self._tokenizer(root / "tokenizers" / manifest.tokenizer.fingerprint, manifest.tokenizer)
        return manifest

    def standalone(self, path: Location) -> Manifest | None:
        """Checks a store that has its shards and its tokenizer inside it."""
        path.require_inside("manifest.json", "extents-*.npy", "shards/*", "tokenizers/*")
        return self.store(path, path, (path / "shards").children, (path / "tokenizers").children())

    def parts(self, shards: Iterable[Location] = (), tokenizers: Iterable[Location] = ()) -> None:
        """Checks each against its own checksums alone."""
        for folder in shards:
            self._shard(folder, None)
        for folder in tokenizers:
            self._tokenizer(folder, None)

    def index(self, folder: Location) -> None:
        """Checks the folder of an index."""
        path = folder / "index.json"
        listed = self._read("index", folder, path.name, lambda: unseal(path, dict[str, npy.ArrayInfo])[0])
        for name, info in (listed or {}).items():
            self._array("index", folder, f"{name}.npy", info)

    def count(self, size: int) -> None:
        """Adds one file to the totals."""
        self.files += 1
        self.bytes += size
        self.advance(size)

    def _shard(self, folder: Location, checksum: str | None) -> None:
        if (shard := self._read("shard", folder, "shard.json", lambda: Shard.open(folder))) is None:
            return
        if checksum not in (None, shard.checksum):
            self.faults.append(Fault("shard", folder, "shard.json", "it is not the one that the manifest lists"))
        for name, info in shard.info.arrays.items():
            self._array("shard", folder, f"{name}.npy", info)

    def _tokenizer(self, folder: Location, listed: TokenizerInfo | None) -> None:
        own = self._read("tokenizer", folder, "info.json", lambda: unseal(folder / "info.json", TokenizerInfo)[0])
        if (info := listed or own) is None:
            return
        self._array("tokenizer", folder, "token_bytes.npy", info.token_bytes)
        for name, checksum in info.files.items():
            data = self._read("tokenizer", folder, f"files/{name}", (folder / "files" / name).read_bytes)
            if data is not None and xxhash.xxh3_128_hexdigest(data) != checksum:
                self.faults.append(
                    Fault("tokenizer", folder, f"files/{name}", "its content does not match its checksum")
                )

    def _array(self, part: Part, folder: Location, file: str, info: npy.ArrayInfo) -> None:
        if problem := self._read(part, folder, file, lambda: npy.fault(folder / file, info)):
            self.faults.append(Fault(part, folder, file, problem))

    def _read(self, part: Part, folder: Location, file: str, read: Callable[[], T]) -> T | None:
        """Counts a file and returns `read()`. If that fails, notes a fault and returns None."""
        path = folder / file
        try:
            self.count(path.size())
            return read()
        except FileNotFoundError:
            problem = "it is missing"
        except OSError as error:
            problem = f"it cannot be read ({error.strerror})"
        except npy.Unusable as error:  # the cause alone: one remedy follows the whole list
            problem = error.problem
        self.faults.append(Fault(part, folder, file, problem))
        return None
