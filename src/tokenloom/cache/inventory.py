"""What a cache holds. Only names of the shapes that tokenloom writes count, so a stranger's files are never listed."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.storage.local import LocalPath
from tokenloom.store.manifest import Manifest, read_manifest

_HEX = "[0-9a-f]{32}"
_NAMES = {
    "stores": _HEX,
    "shards": rf"{_HEX}-\d+",
    "tokenizers": _HEX,
    "indexes": f"{_HEX}-{_HEX}",
    "downloads": rf"{_HEX}(\.\d+|\.json)?|\.{_HEX}",
    "scans": rf"{_HEX}\.json(\.{_HEX})?",
    "tmp": rf"(removed|{_HEX}(-\w+)?)\.{_HEX}",
    "locks": rf"{_HEX}(-{_HEX})?|lease-([0-9a-f]{{16}}-\d+-)?{_HEX}|download-\d+",
}


@dataclass(frozen=True)
class Item:
    """A folder, a download, a scan or a lock. `area` is the folder of the cache that it lies in."""

    area: str
    path: Path
    bytes: int

    @property
    def owner(self) -> str:
        """The name by which a lease protects it."""
        return re.split(r"[-.]", self.path.name)[0]


@dataclass(frozen=True)
class CachedStore:
    """A store in the cache, with everything else there that it needs."""

    item: Item
    manifest: Manifest | None
    """None where it is damaged."""
    needs: frozenset[Item]
    """Its shards, tokenizer and indexes. Other stores may need them too."""
    last_used: float

    @property
    def key(self) -> str:
        return self.item.path.name

    @property
    def bytes(self) -> int:
        return self.item.bytes + sum(item.bytes for item in self.needs)


@dataclass(frozen=True)
class Inventory:
    """Everything that a cache holds."""

    items: list[Item]
    stores: list[CachedStore]
    """The last used comes first."""


def take_inventory(cache: Cache) -> Inventory:
    items = [
        Item(area, path, _size(path))
        for area, pattern in _NAMES.items()
        for path in sorted(cache.root.glob(f"{area}/*"))
        if re.fullmatch(pattern, path.name)
    ]
    named: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        named.setdefault((item.area, item.owner if item.area == "indexes" else item.path.name), []).append(item)
    stores = [_store(cache, item, named) for item in items if item.area == "stores"]
    return Inventory(items, sorted(stores, key=lambda store: -store.last_used))


def _store(cache: Cache, item: Item, named: dict[tuple[str, str], list[Item]]) -> CachedStore:
    last_used = max(modified(item.path), modified(cache.root / "used" / item.path.name))
    try:
        manifest = read_manifest(LocalPath(item.path))
    except TokenloomError:
        return CachedStore(item, None, frozenset(), last_used)
    names = [("shards", entry.name) for entry in manifest.shards] + [("tokenizers", manifest.tokenizer.fingerprint)]
    names += [("shards", name) for name in manifest.made_from]
    names += [("indexes", split.fingerprint) for split in manifest.splits.values()]
    names += [("indexes", entry.name.partition("-")[0]) for entry in manifest.shards]  # those of single shards
    return CachedStore(item, manifest, frozenset(need for name in names for need in named.get(name, ())), last_used)


def modified(path: Path) -> float:
    """The mtime, or 0 for what is not there."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.stat().st_size
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):  # a running job may have moved it since
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
