"""decontaminate: removes the training documents that hold an item of a test file."""

import bisect
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.decontaminate_keys import AgainstKeys, DecontaminateAllKeys, DecontaminateKeys
from tokenloom.select.fates import Candidates
from tokenloom.select.item_files import read_item_files
from tokenloom.select.selection import Example, Removal, Scope, Selection
from tokenloom.store.files import StoreFiles

if TYPE_CHECKING:  # the search brings numba, which a recipe without this key may not need
    from tokenloom.select.items import Items

Asked = tuple[tuple[AgainstKeys, Path], ...]
"""Test files, each with the folder at which their paths start."""
_SHOWN = 400
"""The characters of each text in an example."""


def asked_of(recipe: Recipe, name: str) -> Asked:
    """The recipe's test files and then the source's own, unless the source is exempt."""
    own = DecontaminateKeys.read(recipe.sources[name]).decontaminate
    if own is False:
        return ()
    shared = DecontaminateAllKeys.read(recipe).decontaminate
    return (
        *((keys, recipe.folder_of("decontaminate")) for keys in shared or ()),
        *((keys, recipe.folder_of("decontaminate", name)) for keys in own or ()),
    )


def read_items(asked: Asked) -> "Items":
    from tokenloom.select.items import Items

    return Items([file for keys, base in asked for file in read_item_files(keys, base)])


class Decontaminate(Selection):
    """Acts on the train split alone. For each document that it removes, it keeps the item that matches best."""

    key = "decontaminate"
    cause = "contaminated"
    counts = ("contaminated",)
    key_groups = (DecontaminateKeys, DecontaminateAllKeys)

    def __init__(self) -> None:
        self._read: weakref.WeakKeyDictionary[StoreFiles, dict[Asked, Items]] = weakref.WeakKeyDictionary()
        """The items as they were when each store was opened. The sources of one opening share them."""

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return ["train"] if "train" in names and asked_of(scope.recipe, scope.name) else []

    def settings(self, scope: Scope, split: str) -> list[str | None]:
        lent = scope.lent_tokenizer(scope.name)
        return [self._items(scope, scope.stores[scope.name]).key, lent.fingerprint if lent else None]

    def reads_words(self, source: Source) -> bool:
        return bool(DecontaminateKeys.read(source).decontaminate)

    def choose(self, scope: Scope, candidates: Candidates) -> dict[str, int | Array]:
        """`matches` has a row for each document that it removes, in their order."""
        from tokenloom.select.item_search import FOUND, ITEM, ROW, SHARD, TOTAL, search

        matches = search(scope, self._items(scope, scope.stores[scope.name]))
        kept = [matches[:0]]
        items: set[int] = set()
        for part in candidates:
            own = matches[slice(*np.searchsorted(matches[:, SHARD], [part.number, part.number + 1]))]
            own = own[np.isin(own[:, ROW], part.rows)]
            items.update(np.unique(own[:, ITEM]).tolist())
            own = own[np.lexsort((-own[:, FOUND], -own[:, FOUND] / own[:, TOTAL], own[:, ROW]))]
            rows, firsts = np.unique(own[:, ROW], return_index=True)
            candidates.take_out(part.ids[np.searchsorted(part.rows, rows)])
            kept.append(own[firsts])
        return {"items": len(items), "matches": np.concatenate(kept)}

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        return "It holds a test item."

    def explain(self, scope: Scope, removal: Removal, shard: int, row: int) -> str:
        matches = removal.arrays["matches"][:]
        at = bisect.bisect_left(matches, [shard, row], key=lambda match: match[:2].tolist())
        return _reason(self._items(scope, removal.before), matches[at])

    def reasons(self, scope: Scope, removal: Removal) -> Iterator[tuple[str, int, str]]:
        items = self._items(scope, removal.before)
        matches = removal.arrays["matches"][:]
        for shard, at in groups(matches[:, 0]):
            origins = removal.before.shard(shard).checked("origins")[matches[at, 1], :2]
            for (file, line), match in zip(origins.tolist(), matches[at], strict=True):
                yield *removal.before.manifest.origin(shard, file, line), _reason(items, match)

    def examples(self, scope: Scope, removal: Removal, most: int) -> list[Example]:
        """Spread over the scores from the lowest, by which a threshold is judged. Each shows the matching passage."""
        from tokenloom.select.item_passages import Passages
        from tokenloom.select.item_search import FOUND, ITEM, ROW, SHARD, TOTAL

        items = self._items(scope, removal.before)
        passages = Passages(scope)
        matches = removal.arrays["matches"][:]
        scores = matches[:, FOUND] / matches[:, TOTAL]
        places = np.linspace(0, len(matches) - 1, min(most, len(matches))).astype(np.int64)
        examples = []
        for at in np.argsort(scores, kind="stable")[places]:
            shard, row, item = matches[at, [SHARD, ROW, ITEM]].tolist()
            file, line = removal.before.origin(shard, row)
            other_file, other_line = items.origin(item)
            examples.append(
                Example(
                    file=file,
                    line=line,
                    text=passages.text(matches[at], _SHOWN),
                    other_file=other_file,
                    other_line=other_line,
                    other_text=items.texts[item][:_SHOWN],
                    score=float(scores[at]),
                )
            )
        return examples

    def remedy(self, scope: Scope) -> str:
        return (
            "Each holds a test item. Check that decontaminate names the test files, and not the training data. To "
            "exempt this source, give it decontaminate: false."
        )

    def _items(self, scope: Scope, files: StoreFiles) -> "Items":
        """Reads the test files once for each opening. `files` is the store as this selection finds it."""
        if files not in self._read:
            self._read.update(dict.fromkeys([files, *scope.stores.values()], {}))  # noqa: RUF024
        known = self._read[files]
        if (asked := asked_of(scope.recipe, scope.name)) not in known:
            try:
                known[asked] = read_items(asked)
            except TokenloomError as error:
                raise TokenloomError(f'Source "{scope.name}": decontaminate: {error}') from None
            for note in known[asked].notes():
                warnings.warn(printable(f"decontaminate: {note}"), TokenloomWarning, stacklevel=2)
        return known[asked]


def _reason(items: "Items", match: Ints) -> str:
    _, _, item, found, total, _, _ = match.tolist()
    file, line = items.origin(item)
    return f"It holds the test item at {file}:{line} ({found:,} of {total:,} words, score {found / total:.2f})."
