"""Gives the shards of a store whose tokens lie outside it a copy of those tokens, for `prepare --out`."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenloom.hashing import digest
from tokenloom.store import npy
from tokenloom.store.manifest import Manifest
from tokenloom.store.publish import sync_folder, write_synced
from tokenloom.store.remote import Place
from tokenloom.store.sealed import seal
from tokenloom.store.shard import Shard
from tokenloom.store.store import Folder

_AT_ONCE = 1 << 22


def narrowest(folder: Folder) -> Any:
    return np.min_scalar_type(folder.manifest.tokenizer.vocab_size - 1).name


def whole_name(folder: Folder, number: int) -> str:
    """Another name than in the cache, since it has other files."""
    task, _, place = folder.manifest.shards[number].name.partition("-")
    return f"{digest(task, narrowest(folder))}-{place}"


def write_whole(folder: Folder, number: int, target: Path) -> None:
    shard, dtype = folder.shard(number), narrowest(folder)
    target.mkdir(parents=True)
    arrays = {}
    for name, info in shard.info.arrays.items():
        arrays[name] = npy.write(target / f"{name}.npy", shard.array(name))
        if arrays[name].checksum != info.checksum:
            raise npy.Damaged(shard.folder / f"{name}.npy", "its content does not match its checksum")
    tokens = folder.array(number, "tokens", folder.manifest.dtype, folder.manifest.shards[number].tokens)
    writer = npy.Writer(target / "tokens.npy", in_blocks=True)
    try:
        for at in range(0, max(1, len(tokens)), _AT_ONCE):
            writer.append(tokens[at : at + _AT_ONCE].astype(dtype))
        arrays["tokens"] = writer.finish()
    finally:
        writer.abandon()
    write_synced(target / "shard.json", seal(msgspec.structs.replace(shard.info, arrays=arrays))[0])
    sync_folder(target)


def whole_manifest(folder: Folder, root: Place) -> Manifest:
    """The manifest of a copy whose shards are under `root` already."""
    entries = []
    for number, entry in enumerate(folder.manifest.shards):
        shard = Shard.open(root / "shards" / whole_name(folder, number))
        entries.append(msgspec.structs.replace(entry, name=shard.folder.name, checksum=shard.checksum))
    return msgspec.structs.replace(folder.manifest, shards=entries, dtype=narrowest(folder))
