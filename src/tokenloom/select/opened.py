"""Runs the selections that act when a recipe is opened. Each result is cached, so a warm start reads no document."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.cache.cache import Allocate, Cache
from tokenloom.errors import TokenloomError
from tokenloom.kinds.table import kind_named
from tokenloom.recipe import Recipe
from tokenloom.select.dedupe_against import source_order
from tokenloom.select.fates import REMOVED, Candidates, Fates, ShardCandidates
from tokenloom.select.selection import Removal, Scope, Selection
from tokenloom.select.table import SELECTIONS
from tokenloom.store.files import StoreFiles
from tokenloom.store.paged import IndexArray
from tokenloom.store.split import describe, edges_of

_KEPT = 0
_FIGURE = "figure_"
_ARRAY = "array_"


def scope_of(name: str, recipe: Recipe, stores: Mapping[str, StoreFiles]) -> Scope:
    return Scope(name=name, recipe=recipe, kind=kind_named(stores[name].manifest.kind), stores=stores)


def narrow(
    recipe: Recipe, stores: dict[str, StoreFiles], cache: Cache
) -> tuple[dict[str, StoreFiles], dict[str, list[Removal]]]:
    """The stores with their splits narrowed, and what each lost. A selection sees what the earlier ones have left."""
    removals: dict[str, list[Removal]] = {name: [] for name in stores}

    def apply(selection: Selection, name: str, stores: dict[str, StoreFiles]) -> StoreFiles:
        scope = scope_of(name, recipe, stores)
        narrowed, lost = apply_selection(selection, scope, cache)
        removals[name] += lost
        for removal in lost:
            if removal.split == "train" and removal.documents == removal.total:
                raise TokenloomError(
                    f'Source "{name}" has nothing left to train on: {removal.documents:,} documents are left out, '
                    f"starting with {removal.file}:{removal.line}. {selection.remedy(scope)}"
                )
        return narrowed

    opened = (selection for selection in SELECTIONS.values() if not selection.stored)
    for by_source, selections in itertools.groupby(opened, lambda selection: selection.by_source):
        if by_source:
            for name, selection in itertools.product(filter(stores.__contains__, source_order(recipe)), selections):
                if (narrowed := apply(selection, name, stores)) is not stores[name]:
                    stores = stores | {name: narrowed}
        else:
            for selection in selections:
                stores = selection.finish(recipe, {name: apply(selection, name, stores) for name in stores})
    return stores, removals


def apply_selection(selection: Selection, scope: Scope, cache: Cache) -> tuple[StoreFiles, list[Removal]]:
    """One source's store as the selection leaves it, and what each split lost."""
    files = narrowed = scope.stores[scope.name]
    removals = []
    for split in selection.splits(scope, list(files.manifest.splits)):
        what = [selection.key, split == "train", files.identity(split), selection.settings(scope, split)]
        owner = files.whole.manifest.splits[split].fingerprint
        found = cache.shared_index(owner, what, functools.partial(_choose, selection, scope, split))
        if found["removed"][0]:
            removals.append(_removal(selection, scope, split, found))
            narrowed = _apply(narrowed, removals[-1], found)
            reasons = functools.partial(selection.reasons, scope, removals[-1])
            narrowed = replace(narrowed, removed=(*narrowed.removed, reasons))
    return selection.listed(scope, narrowed) if removals else narrowed, removals


def parts_of(files: StoreFiles, split: str) -> Iterator[ShardCandidates]:
    """The documents of a split, for a look at them that takes none out."""
    taken = files.taken(split)
    for number in range(*files.manifest.splits[split].shards):
        if len(rows := np.flatnonzero(taken(number))):
            yield ShardCandidates(number, files.whole_shard(number), rows, rows)


def _choose(selection: Selection, scope: Scope, split: str, allocate: Allocate) -> dict[str, Array]:
    """`removed` is a count and the place of the first. If there are any, the rest describes what stays."""
    files = scope.stores[scope.name]
    numbers = range(*files.manifest.splits[split].shards)
    shards = [files.whole_shard(number) for number in numbers]
    taken = files.taken(split)
    # 1. Let the selection take documents out. `allocate` puts their fates on disk where there are many.
    total = sum(shard.rows("hashes") for shard in shards)
    fates = Fates(shards, allocate(total // 8 + 1).view(np.uint8)[:total], numbers.start)
    for number, values in zip(numbers, fates.of_shards(), strict=True):
        values[:] = np.where(taken(number), _KEPT, REMOVED)
    candidates = Candidates(fates, split, _KEPT)
    figures = selection.choose(scope, candidates) or {}
    if not candidates.taken_out:
        return {"removed": np.zeros(3, np.int64)}
    # 2. Find the first of them.
    for number, values in zip(numbers, fates.of_shards(), strict=True):
        if len(gone := np.flatnonzero(taken(number) & (values != _KEPT))):
            removed = np.array([candidates.taken_out, number, gone[0]])
            break
    # 3. List the others as extents.
    rows = sum(len(edges_of(values == _KEPT)) // 2 for values in fates.of_shards()) + 1
    extents = allocate(7 * rows).reshape(rows, 7)
    filled = 0

    def append(part: Ints) -> None:
        nonlocal filled
        extents[filled : filled + len(part)] = part
        filled += len(part)

    info = describe(shards, numbers.start, (values == _KEPT for values in fates.of_shards()), append)
    file, line, _ = shards[removed[1] - numbers.start].checked("origins")[removed[2]].tolist()
    arrays = {_ARRAY + name: value for name, value in figures.items() if isinstance(value, np.ndarray)}
    arrays |= {_FIGURE + name: np.array([value]) for name, value in figures.items() if _ARRAY + name not in arrays}
    return {
        "removed": np.array([removed[0], removed[1], file, line]),
        "extents": extents,
        "sizes": np.array([info.documents, info.tokens, info.bytes]),
        "fingerprint": np.frombuffer(bytes.fromhex(info.fingerprint), np.uint8),
    } | arrays


def _removal(selection: Selection, scope: Scope, split: str, found: Mapping[str, IndexArray]) -> Removal:
    before = scope.stores[scope.name]
    documents, shard, file, line = found["removed"][:].tolist()
    file, line = before.manifest.origin(shard, file, line)
    return Removal(
        selection=selection,
        split=split,
        before=before,
        documents=documents,
        file=file,
        line=line,
        figures={name.removeprefix(_FIGURE): int(found[name][0]) for name in found if name.startswith(_FIGURE)},
        arrays={name.removeprefix(_ARRAY): found[name] for name in found if name.startswith(_ARRAY)},
    )


def _apply(files: StoreFiles, removal: Removal, found: Mapping[str, IndexArray]) -> StoreFiles:
    """The store with what `_choose` found. A split that has nothing left is gone."""
    manifest = files.manifest
    documents, tokens, size = found["sizes"][:].tolist()
    fingerprint = found["fingerprint"][:].tobytes().hex()
    info = msgspec.structs.replace(
        manifest.splits[removal.split], documents=documents, tokens=tokens, bytes=size, fingerprint=fingerprint
    )
    splits = {name: own for name, own in (manifest.splits | {removal.split: info}).items() if own.documents}
    count = removal.selection.count(removal.split)
    counts = manifest.counts | {count: manifest.counts.get(count, 0) + removal.documents}
    return replace(
        files,
        manifest=msgspec.structs.replace(manifest, splits=splits, counts=counts),
        stored=files.stored or manifest,
        narrowed=files.narrowed | {removal.split: found["extents"]},
    )
