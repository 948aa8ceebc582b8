"""Finds, by their hashes, the documents of which some removed ones are exact copies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokenloom.select.hash_set import HashSet
from tokenloom.select.opened import parts_of
from tokenloom.splits import train_first
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import CONTENT, GROUP, TOKENS

# So many of the documents that no split takes are looked up. `sample` may have removed them too.
_MOST_TRIED = 1 << 16


@dataclass(frozen=True)
class Place:
    """Where a document is stored."""

    source: str
    shard: int
    row: int


def first_copies(name: str, files: StoreFiles, most: int) -> list[tuple[Place, Place]]:
    """Some documents that no split of a store takes, each with the first copy of it. No two have the same text."""
    found: list[tuple[Place, Place]] = []
    for shards in dict.fromkeys(files.manifest.splits[split].shards for split in train_first(files.manifest.splits)):
        if len(found) < most:
            found += [pair for pair in _first_copies(name, files, range(*shards), most) if pair not in found]
    return found[:most]


def _first_copies(name: str, files: StoreFiles, shards: range, most: int) -> list[tuple[Place, Place]]:
    # 1. List early documents that no split takes: the last one for each pair of hashes.
    taken = [files.taken(split) for split in files.manifest.splits]
    gone: dict[tuple[int, int], Place] = {}
    left = _MOST_TRIED
    for shard in shards:
        rows = np.flatnonzero(~np.logical_or.reduce([flags(shard) for flags in taken]))[:left]
        if len(rows):
            hashes = files.shard(shard).checked("hashes")[rows][:, [CONTENT, GROUP]].tolist()
            gone |= {(a, b): Place(name, shard, row) for (a, b), row in zip(hashes, rows.tolist(), strict=True)}
        if not (left := left - len(rows)):
            break
    if not gone:
        return []
    # 2. The first document with those hashes is either that one itself, or the copy that `dedupe` kept.
    wanted = HashSet(np.array([content for content, _ in gone], np.uint64))
    found = []
    for shard in shards:
        if not files.manifest.shards[shard].documents:
            continue
        stored = files.shard(shard).checked("hashes")
        rows = np.sort(wanted.find(stored[:, CONTENT])[0])
        distinct, firsts = np.unique(stored[rows][:, [CONTENT, GROUP]], axis=0, return_index=True)
        for at in np.argsort(firsts):
            first = Place(name, shard, int(rows[firsts[at]]))
            if (copy := gone.pop(tuple(distinct[at].tolist()), first)) != first:
                found.append((copy, first))
            if len(found) == most or not gone:
                return found
    return found


def held_out_twin(stores: Mapping[str, StoreFiles], place: Place, split: str) -> Place | None:
    """A held-out document with the text of one that `split` has lost, or else with its tokens or its prompt."""
    hashes = stores[place.source].shard(place.shard).array("hashes")[place.row]
    held_out = [(name, own) for name, files in stores.items() for own in files.manifest.splits if own != "train"]
    for column in (CONTENT, TOKENS, GROUP):
        for name, own in held_out:
            for part in parts_of(stores[name], own) if split in ("train", own) else ():
                if len(rows := part.rows[part.hashes[:, column] == hashes[column]]):
                    return Place(name, part.number, int(rows[0]))
    return None
