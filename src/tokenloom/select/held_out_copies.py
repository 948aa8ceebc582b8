"""Keeps held-out documents out of training, and out of a second evaluation, over all the sources of a recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.recipe import Recipe
from tokenloom.select.fates import Candidates
from tokenloom.select.hash_set import HashSet
from tokenloom.select.selection import Removal, Scope, Selection
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import CONTENT, GROUP, TOKENS

AT_ONCE = 1 << 21
"""Held-out documents in memory at once, at about 60 bytes each."""
_FEW_PROMPTS = 20


class HeldOutCopies(Selection):
    """Training loses whatever shares its text, its prompt or its tokens with a held-out document.

    A document that the same held-out split has in several sources stays in the smallest of them.
    """

    key = "held_out_copies"
    cause = "held_out_copy"
    counts = ("held_out_copies", "evaluated_in_another_source")

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return [] if scope.source.held_out_copies == "keep" else [name for name in names if _others(scope, name)]

    def settings(self, scope: Scope, split: str) -> Any:
        return sorted(files.identity(name) for files, name in _others(scope, split))

    def choose(self, scope: Scope, candidates: Candidates) -> dict[str, int]:
        """`by_group` counts the documents that share only their prompt, or their question, with a held-out one."""
        columns = [CONTENT, TOKENS, GROUP] if candidates.split == "train" else [CONTENT, TOKENS]
        by_group = 0
        for load in _loads(_others(scope, candidates.split)):
            if candidates.split == "train":
                _require_one_cut(scope, load)
            wanted = {column: HashSet(load[:, column]) for column in columns}
            for part in candidates:
                is_copy = np.zeros(len(part.ids), bool)
                for column, among in wanted.items():
                    found = among.find(part.hashes[:, column])[0]
                    if column == GROUP:
                        by_group += int(np.count_nonzero(~is_copy[found]))
                    is_copy[found] = True
                candidates.take_out(part.ids[is_copy])
        return {"by_group": by_group}

    def count(self, split: str) -> str:
        return self.counts[0] if split == "train" else self.counts[1]

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        fate = "is held out, so it is not trained" if split == "train" else "is evaluated in another source"
        return f"A copy of it, or a record with its prompt, {fate}."

    def review(self, scope: Scope, removal: Removal) -> str:
        """Where many documents open alike, that opening is no prompt to hold out, so the user is asked."""
        source = scope.source
        by_group = removal.figures["by_group"]
        ungrouping = scope.kind.ungrouping_key(source)
        if by_group > max(_FEW_PROMPTS, removal.total // 4) and ungrouping and not source.wrote(self.key):
            raise TokenloomError(
                f'Source "{scope.name}": {by_group:,} of {removal.total:,} training {scope.kind.display.documents} '
                "open with the prompt of a held-out one, and differ from it. To leave them out, set held_out_copies: "
                f"remove. To train on them, set {'held_out_copies: keep' if source.store else ungrouping}."
            )
        is_train = removal.split == "train"
        fate = "are held out too, so they are not trained" if is_train else "are evaluated in another source"
        return (
            f"{removal.documents:,} of {removal.total:,} {removal.split} documents {fate}. "
            f"The first is {removal.file}:{removal.line}."
        )

    def remedy(self, scope: Scope) -> str:
        return (
            "Every training document is also held out. Check the files of each split. To train on them all the same, "
            "set held_out_copies: keep."
        )

    def finish(self, recipe: Recipe, stores: dict[str, StoreFiles]) -> dict[str, StoreFiles]:
        """Each train split says what it is clear of, so that a copy made by `prepare --out` is not compared again."""
        clear_of = tuple(sorted({files.manifest.splits[name].fingerprint for files, name in _held_out(stores)}))
        marked = dict(stores)
        for source, files in stores.items():
            splits = dict(files.manifest.splits)
            if clear_of and "train" in splits and recipe.sources[source].held_out_copies != "keep":
                splits["train"] = msgspec.structs.replace(splits["train"], clear_of=clear_of)
                marked[source] = replace(files, manifest=msgspec.structs.replace(files.manifest, splits=splits))
        return marked


def _require_one_cut(scope: Scope, held_out: Array) -> None:
    """Where the source is one text whose end is held out, only that end may be. It has the whole text's group."""
    files = scope.stores[scope.name].whole
    if not files.manifest.made_from or "validation" not in files.manifest.splits:
        return
    number = next(number for number, entry in enumerate(files.manifest.shards) if entry.documents)
    end = files.whole_shard(number).checked("hashes")[-1]
    if ((held_out[:, GROUP] == end[GROUP]) & (held_out[:, CONTENT] != end[CONTENT])).any():
        raise TokenloomError(
            f'Source "{scope.name}" holds out the end of {files.origin(number, 0)[0]}, and the recipe also holds out '
            "another part of the same text, which would be trained. Give every source of it the same holdout."
        )


def _held_out(stores: Mapping[str, StoreFiles]) -> list[tuple[StoreFiles, str]]:
    """All held-out splits, the smallest first."""
    found = [(files, name) for files in stores.values() for name in files.manifest.splits if name != "train"]
    return sorted(found, key=lambda one: one[0].manifest.splits[one[1]].documents)


def _others(scope: Scope, split: str) -> list[tuple[StoreFiles, str]]:
    """The splits of which this one may hold no copy, and is not known to hold none."""
    own = scope.stores[scope.name]
    others = _held_out(scope.stores)
    if split != "train":
        others = [(files, name) for files, name in others[: others.index((own, split))] if name == split]
    clear_of = own.manifest.splits[split].clear_of
    return [(files, name) for files, name in others if files.manifest.splits[name].fingerprint not in clear_of]


def _loads(splits: list[tuple[StoreFiles, str]]) -> Iterator[Array]:
    """The hashes of all their documents, about AT_ONCE at a time."""
    parts: list[Array] = []
    size = 0
    for files, name in splits:
        taken = files.taken(name)
        for number in range(*files.manifest.splits[name].shards):
            shard = files.whole_shard(number)
            if (flags := taken(number)).any():
                parts.append(shard.checked("hashes")[flags])
                size += len(parts[-1])
            if size >= AT_ONCE:
                yield np.concatenate(parts)
                parts = []
                size = 0
    if parts:
        yield np.concatenate(parts)
