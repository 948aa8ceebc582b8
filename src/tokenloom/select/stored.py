"""Runs the selections that act when a store is made, after the split fields of the records have had their say."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Array, bounds
from tokenloom.errors import TokenloomError
from tokenloom.read.split_field import MARKED_SPLITS
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.key_groups import Keys
from tokenloom.select.fates import REMOVED, Candidates, Fates
from tokenloom.select.selection import Scope
from tokenloom.select.table import SELECTIONS
from tokenloom.store.manifest import BY_FIELD
from tokenloom.store.shard import HELD_OUT, Shard


@dataclass(frozen=True)
class Chosen:
    """The documents of one split."""

    first: int
    stop: int
    """The range of the store's shards that it draws on."""
    taken: Iterator[Array] | None
    """Flags for the documents of each of those shards. None takes all."""


def selection_settings(source: Source, recipe: Recipe) -> dict[str, Any]:
    """JSON for all that decides which of a source's documents its store lists."""
    given = source.given_at("select")
    found = {name: value.given() if isinstance(value, Keys) else value for name, value in given.items()}
    return found | ({"seed": recipe.seed} if source.sample else {})


def assign_splits(scope: Scope, shards: dict[str, list[Shard]], counts: Counter[str]) -> dict[str, Chosen]:
    """`shards` are those of each split's files. What is taken out is added to `counts`."""
    # 1. Find the splits. Split fields and `holdout` add some, which draw on the training files too.
    ranges = dict(zip(shards, itertools.pairwise(bounds(list(map(len, shards.values()))).tolist()), strict=True))
    trains = shards.get("train", [])
    marks = {int(mark) for shard in trains if shard.rows(HELD_OUT) for mark in np.unique(shard.checked(HELD_OUT)[:, 1])}
    partial: set[str] = set()

    def draw_on_train(name: str) -> None:
        ranges[name] = 0, ranges.get(name, ranges["train"])[1]
        partial.update((name, "train"))

    for mark in sorted(marks):
        draw_on_train(MARKED_SPLITS[mark])
    work = []
    for selection in SELECTIONS.values():
        for split in selection.splits(scope, list(ranges)) if selection.stored else ():
            work.append((selection, split))
            partial.add(split)
            if selection.moves_to:
                draw_on_train(selection.moves_to)
    if not partial:
        return {name: Chosen(*span, None) for name, span in ranges.items()}
    if len(ranges) >= REMOVED:
        raise TokenloomError(f'Source "{scope.name}" has {len(ranges)} splits, and the limit is {REMOVED - 1}.')

    # 2. Each document starts in the split of its file, or in the one that its record names.
    assert scope.scratch is not None
    fate = {name: number for number, name in enumerate(ranges)}
    fates = _starting_fates(shards, fate, scope.scratch / "fates")
    if marks:
        counts[BY_FIELD] = _follow_marks(fates, fate)
        all_marked = counts[BY_FIELD] == sum(shard.rows("hashes") for shard in trains)
        if all_marked and not (scope.source.holdout or scope.source.sample):
            del ranges["train"]

    # 3. Run the selections.
    for selection, split in work:
        candidates = Candidates(fates, split, fate[split], fate[selection.moves_to] if selection.moves_to else REMOVED)
        selection.choose(scope, candidates)
        if not selection.moves_to:
            counts[selection.count(split)] += candidates.taken_out

    def taken(name: str) -> Iterator[Array]:
        return (own == fate[name] for own in itertools.islice(fates.of_shards(), *ranges[name]))

    return {name: Chosen(*span, taken(name) if name in partial else None) for name, span in ranges.items()}


def _starting_fates(shards: dict[str, list[Shard]], fate: dict[str, int], path: Path) -> Fates:
    # The bytes are written out, since a map of a sparse file on a full disk kills the process.
    with path.open("wb") as file:
        for split, members in shards.items():
            for shard in members:
                file.write(bytes([fate[split]]) * shard.rows("hashes"))
        file.write(bytes(1))  # an empty file cannot be mapped
    return Fates(list(itertools.chain(*shards.values())), np.memmap(path, np.uint8, "r+"))


def _follow_marks(fates: Fates, fate: dict[str, int]) -> int:
    """Moves the training documents whose records name another split, and returns their number."""
    of_marks = np.array([fate.get(name, 0) for name in MARKED_SPLITS])
    moved = 0
    for shard, values in zip(fates.shards, fates.of_shards(), strict=True):
        if shard.rows(HELD_OUT) and values[0] == fate["train"]:
            documents, marks = shard.checked(HELD_OUT).T
            values[documents] = of_marks[marks]
            moved += len(documents)
    return moved
