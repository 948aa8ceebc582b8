"""Keeps held-out documents out of training, and out of a second evaluation, over all the sources of a recipe.

Only the shards' hashes are compared. The answer is an index in the cache, so a warm start reads no hash.
"""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.cache.cache import Allocate, Cache
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import SplitInfo
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import CONTENT, GROUP, TOKENS
from tokenloom.store.split import describe, edges_of

HELD_OUT_COPIES, EVALUATED_ELSEWHERE = "held_out_copies", "evaluated_in_another_source"
AT_ONCE = 1 << 21
"""Held-out documents in memory at once, at about 60 bytes each."""
_MOST_BITS = 24


class HashSet:
    """Says which of many hashes are among a few. A table of leading bits spares most of them the binary search."""

    def __init__(self, hashes: Array) -> None:
        self.sorted = np.unique(hashes)
        self._shift = 64 - min(_MOST_BITS, len(self.sorted).bit_length() + 6)
        self._possible = np.zeros(1 << (64 - self._shift), bool)
        self._possible[self.sorted >> self._shift] = True

    def find(self, hashes: Array) -> tuple[Ints, Ints]:
        """The places of the hashes that it holds, and the place of each in `sorted`."""
        near = np.flatnonzero(self._possible[hashes >> self._shift])
        at = np.minimum(np.searchsorted(self.sorted, hashes[near]), len(self.sorted) - 1)
        found = self.sorted[at] == hashes[near]
        return near[found], at[found]


@dataclass(frozen=True, eq=False)
class _Split:
    source: str
    name: str
    folder: StoreFiles

    @property
    def info(self) -> SplitInfo:
        return self.folder.manifest.splits[self.name]

    @functools.cached_property
    def identity(self) -> str:
        """Its fingerprint stands for the tokens alone. This also stands for the other hashes, and where each lies."""
        checksums = [entry.checksum for entry in self.folder.manifest.shards[slice(*self.info.shards)]]
        return digest(self.info.shards, checksums, self.info.extents and self.info.extents.checksum)

    def may_overlap(self, other: "_Split") -> bool:
        return other.info.fingerprint not in self.info.clear_of


@dataclass(frozen=True)
class Removal:
    """What one split lost."""

    split: str
    documents: int
    by_group: int
    """Those of them that share only their prompt, or their question, with a held-out one."""
    file: str
    line: int
    """Where the first of them came from."""


def without_copies(
    folders: Mapping[str, StoreFiles], keeping: Container[str], cache: Cache
) -> dict[str, tuple[StoreFiles, list[Removal]]]:
    """Each folder with its splits narrowed, but for the sources that are `keeping` their copies.

    Training loses whatever shares its text, its prompt or its tokens with a held-out document. A document that the
    same held-out split has in several sources stays in the smallest of them.
    """
    splits = [_Split(source, name, folder) for source, folder in folders.items() for name in folder.manifest.splits]
    held_out = sorted((one for one in splits if one.name != "train"), key=lambda one: one.info.documents)
    result = {source: (folder, list[Removal]()) for source, folder in folders.items()}
    for split in splits:
        if split.source in keeping:
            continue
        others, columns = held_out, [CONTENT, TOKENS, GROUP]
        if split.name != "train":
            others = [other for other in held_out[: held_out.index(split)] if other.name == split.name]
            columns = [CONTENT, TOKENS]
        unsettled = list(filter(split.may_overlap, others))
        if unsettled:
            what = ["held out", columns, split.identity, sorted(other.identity for other in unsettled)]
            build = functools.partial(_narrow, split, unsettled, columns)
            found = cache.shared_index(split.info.fingerprint, what, build)
            folder, removals = result[split.source]
            if found["removed"][0]:
                result[split.source] = _apply(folder, split, found, removals), removals
    left = [pair for folder, _ in result.values() for pair in folder.manifest.splits.items()]
    clear_of = tuple(sorted({info.fingerprint for name, info in left if name != "train"}))
    return {name: (one if name in keeping else _marked(one, clear_of), lost) for name, (one, lost) in result.items()}


def _loads(splits: Sequence[_Split]) -> Iterator[Array]:
    """The hashes of all their documents, about AT_ONCE at a time."""
    parts, size = [], 0
    for split in splits:
        taken = split.folder.taken(split.name)
        for number in range(*split.info.shards):
            shard = split.folder.whole_shard(number)
            if (flags := taken(number)).any():
                parts.append(shard.checked("hashes")[flags])
                size += len(parts[-1])
            if size >= AT_ONCE:
                yield np.concatenate(parts)
                parts, size = [], 0
    if parts:
        yield np.concatenate(parts)


def _narrow(split: _Split, others: Sequence[_Split], columns: list[int], allocate: Allocate) -> dict[str, Array]:
    """`removed` is the count of copies and the place of the first. If there are any, the rest describes what stays."""
    folder, numbers = split.folder, range(*split.info.shards)
    shards, taken = [folder.whole_shard(number) for number in numbers], folder.taken(split.name)
    counts = [shard.rows("hashes") for shard in shards]
    # One byte for each document, which `allocate` puts on disk where there are many.
    kept = np.split(allocate(sum(counts) // 8 + 1).view(bool)[: sum(counts)], np.cumsum(counts)[:-1])
    for number, flags in zip(numbers, kept, strict=True):
        flags[:] = taken(number)
    by_group = 0
    for load in _loads(others):
        wanted = {column: HashSet(load[:, column]) for column in columns}
        for shard, flags in zip(shards, kept, strict=True):
            hashes = shard.checked("hashes")
            for column, among in wanted.items():
                copies = among.find(hashes[:, column])[0]
                by_group += int(flags[copies].sum()) if column == GROUP else 0
                flags[copies] = False
    removed = split.info.documents - sum(map(np.count_nonzero, kept))
    if not removed:
        return {"removed": np.zeros(4, np.int64)}

    gone = ((number, np.flatnonzero(taken(number) & ~flags)) for number, flags in zip(numbers, kept, strict=True))
    number, documents = next(pair for pair in gone if len(pair[1]))
    file, line, _ = shards[number - numbers.start].checked("origins")[documents[0]].tolist()
    rows = sum(len(edges_of(flags)) // 2 for flags in kept) + 1
    extents, filled = allocate(7 * rows).reshape(rows, 7), 0

    def append(part: Ints) -> None:
        nonlocal filled
        extents[filled : filled + len(part)] = part
        filled += len(part)

    info = describe(shards, numbers.start, kept, append)
    return {
        "removed": np.array([removed, number, file, line]),
        "by_group": np.array([by_group]),
        "extents": extents,
        "sizes": np.array([info.documents, info.tokens, info.bytes]),
        "fingerprint": np.frombuffer(bytes.fromhex(info.fingerprint), np.uint8),
    }


def _apply(folder: StoreFiles, split: _Split, found: Mapping[str, IndexArray], removals: list[Removal]) -> StoreFiles:
    """The folder with what `_narrow` found. A held-out split that has nothing left is gone."""
    manifest, (removed, number, file, line) = folder.manifest, found["removed"][:].tolist()
    entry, (documents, tokens, size) = manifest.shards[number], found["sizes"][:].tolist()
    removals.append(
        Removal(split.name, removed, int(found["by_group"][0]), manifest.files[entry.file + file], entry.line + line)
    )
    if not documents and split.name == "train":
        raise TokenloomError(
            f'Source "{split.source}": every training document is also held out, starting with '
            f"{removals[-1].file}:{removals[-1].line}. Check the files of each split. To train on them all the same, "
            "set held_out_copies: keep."
        )
    fingerprint = found["fingerprint"][:].tobytes().hex()
    info = msgspec.structs.replace(split.info, documents=documents, tokens=tokens, bytes=size, fingerprint=fingerprint)
    splits = {name: own for name, own in (manifest.splits | {split.name: info}).items() if own.documents}
    count = HELD_OUT_COPIES if split.name == "train" else EVALUATED_ELSEWHERE
    counts = manifest.counts | {count: manifest.counts.get(count, 0) + removed}
    return replace(
        folder,
        manifest=msgspec.structs.replace(manifest, splits=splits, counts=counts),
        stored=folder.stored or manifest,
        narrowed=folder.narrowed | {split.name: found["extents"]},
    )


def _marked(folder: StoreFiles, clear_of: tuple[str, ...]) -> StoreFiles:
    """Its train split says what it is clear of, so that a copy made by `prepare --out` is not compared again."""
    splits = dict(folder.manifest.splits)
    if "train" not in splits or not clear_of:
        return folder
    splits["train"] = msgspec.structs.replace(splits["train"], clear_of=clear_of)
    return replace(folder, manifest=msgspec.structs.replace(folder.manifest, splits=splits))
