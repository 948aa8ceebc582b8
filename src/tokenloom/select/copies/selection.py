"""What the selections that remove copies share: a cached search, and the account of what matched what."""

import bisect
import functools
import json
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.select.copies.documents import (
    BOTH,
    COLUMNS,
    EITHER,
    IS_EXACT,
    OTHER_ROW,
    OTHER_SHARD,
    OTHER_SOURCE,
    ROW,
    SHARD,
    Documents,
    Search,
)
from tokenloom.select.copies.spill import scratch, table_of
from tokenloom.select.fates import Candidates
from tokenloom.select.selection import Example, Removal, Scope, Selection
from tokenloom.store.paged import IndexArray

_AT_ONCE = 1 << 16
_SHOWN_CHARACTERS = 300


def draws_holdout(scope: Scope, name: str) -> bool:
    """Whether `holdout` has drawn documents from a source's training files that must be apart from the others."""
    source = scope.recipe.sources[name]
    has_both = {"train", "validation"} <= scope.stores[name].manifest.splits.keys()
    return bool(source.holdout) and has_both and source.held_out_copies != "keep"


def training_files(scope: Scope, split: str) -> Documents | None:
    """The documents of the source's training files, if this split has any of them."""
    drawn = draws_holdout(scope, scope.name)
    if split == "train" or (split == "validation" and drawn):
        return Documents(scope.name, "train", with_drawn=drawn)
    return None


class CopySelection(Selection):
    """Takes out what a search finds. Two splits may ask for the same search, which then runs once."""

    by_source = True

    @abstractmethod
    def search(self, scope: Scope, split: str) -> Search | None:
        """None if it does not act on this split."""

    @abstractmethod
    def sentence(self, copy_of: str, source: str) -> str:
        """Why a document goes. `copy_of` is like "a copy of a.jsonl:3", and `source` has that one."""

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return [name for name in names if self.search(scope, name)]

    def settings(self, scope: Scope, split: str) -> Any:
        search = self.search(scope, split)
        return search and search.identity(scope)

    def choose(self, scope: Scope, candidates: Candidates) -> dict[str, int | Array]:
        """`matches` has this split's rows of the table, and `differing` counts those that are no exact copy."""
        search = self.search(scope, candidates.split)
        assert search is not None
        table = _matches(scope, search)

        def take_out() -> Iterator[Array]:
            for part in candidates:
                own = table[_first_at(table, part.number, 0) : _first_at(table, part.number + 1, 0)]
                own = own[np.isin(own[:, ROW], part.rows)]
                candidates.take_out(part.ids[np.searchsorted(part.rows, own[:, ROW])])
                yield own

        with scratch(scope) as folder:
            matches = table_of(take_out(), COLUMNS, folder)
        return {
            "matches": matches,
            "sources": np.frombuffer(json.dumps(search.sources).encode(), np.uint8),
            "differing": len(matches) - int(np.count_nonzero(matches[:, IS_EXACT])),
        }

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        return f"{self.key} removes it as a copy."

    def explain(self, scope: Scope, removal: Removal, shard: int, row: int) -> str:
        table = removal.arrays["matches"]
        return self._reason(_Places(scope, removal), table[_first_at(table, shard, row)].tolist())[2]

    def reasons(self, scope: Scope, removal: Removal) -> Iterator[tuple[str, int, str]]:
        table = removal.arrays["matches"]
        places = _Places(scope, removal)
        for first in range(0, len(table), _AT_ONCE):
            yield from (self._reason(places, match) for match in table[first : first + _AT_ONCE].tolist())

    def examples(self, scope: Scope, removal: Removal, most: int) -> list[Example]:
        """Spread evenly over what it took out."""
        table = removal.arrays["matches"]
        places = _Places(scope, removal)
        count = min(most, len(table))
        found = []
        for number in range(count):
            match = table[number * len(table) // count].tolist()
            own = scope.name, match[SHARD], match[ROW]
            other = places.sources[match[OTHER_SOURCE]], match[OTHER_SHARD], match[OTHER_ROW]
            file, line = places.origin(*own)
            other_file, other_line = places.origin(*other)
            text, other_text = places.text(*own), places.text(*other)
            found.append(
                Example(
                    file=file,
                    line=line,
                    text=text,
                    other_file=other_file,
                    other_line=other_line,
                    other_text=other_text,
                    score=match[BOTH] / match[EITHER] if match[EITHER] else 1.0,
                )
            )
        return found

    def review(self, scope: Scope, removal: Removal) -> str | None:
        if removal.documents < removal.total:
            return None
        return f"{self.key} leaves none of its {removal.total:,} {removal.split} documents, so it has no such split."

    def _reason(self, places: "_Places", match: list[int]) -> tuple[str, int, str]:
        source = places.sources[match[OTHER_SOURCE]]
        file, line = places.origin(source, match[OTHER_SHARD], match[OTHER_ROW])
        if match[IS_EXACT]:
            copy_of = f"a copy of {file}:{line}"
        else:  # rounded down, so that 1.00 means the very same shingles
            copy_of = f"a near-copy (similarity {100 * match[BOTH] // match[EITHER] / 100:.2f}) of {file}:{line}"
        return *places.origin(places.name, match[SHARD], match[ROW]), self.sentence(copy_of, source)


class _Places:
    """Looks up where the documents of a removal's matches came from."""

    def __init__(self, scope: Scope, removal: Removal) -> None:
        self.name = scope.name
        self.sources: list[str] = json.loads(removal.arrays["sources"][:].tobytes())
        self._stores = scope.stores
        self._words = functools.cache(scope.words)
        self._origins: Callable[[str, int], Array] = functools.lru_cache(64)(
            lambda source, shard: scope.stores[source].shard(shard).array("origins")
        )

    def origin(self, source: str, shard: int, row: int) -> tuple[str, int]:
        file, line, _ = self._origins(source, shard)[row].tolist()
        return self._stores[source].manifest.origin(shard, file, line)

    def text(self, source: str, shard: int, row: int) -> str:
        """A document's start. It is empty where no tokenizer can decode it."""
        try:
            words = self._words(source)
        except TokenloomError:
            return ""
        return words.text(shard, row, _SHOWN_CHARACTERS)


def _matches(scope: Scope, search: Search) -> IndexArray:
    from tokenloom.select.copies.search import find_matches  # brings numba, which preparing does not need

    owner = scope.stores[scope.name].whole.manifest.splits[search.own.split].fingerprint
    found = scope.cache.shared_index(owner, search.identity(scope), lambda _: {"matches": find_matches(scope, search)})
    return found["matches"]


def _first_at(table: IndexArray, shard: int, row: int) -> int:
    """The first match that is not before this document."""
    return bisect.bisect_left(range(len(table)), [shard, row], key=lambda at: table[at][: ROW + 1].tolist())
