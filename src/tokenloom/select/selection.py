"""What a selection is: a rule that takes documents out of a split, and can say why it took each."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenloom.arrays import Array
from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.kinds.kind import Kind
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.select.fates import Candidates
from tokenloom.store.files import StoreFiles
from tokenloom.store.npy import Unusable
from tokenloom.store.paged import IndexArray
from tokenloom.store.vocabulary import Vocabulary
from tokenloom.tokenizer import Definition, define
from tokenloom.tokenizer.added_tokens import with_tokens

if TYPE_CHECKING:
    from tokenloom.words import StoreWords


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The source that a selection works on, and what it may look at besides its candidates."""

    name: str
    recipe: Recipe
    kind: Kind
    stores: Mapping[str, StoreFiles] = field(default_factory=dict)
    """Of all sources, with their hashes, columns and tokens. Empty while a store is made."""
    scratch: Path | None = None
    """A folder for temporary files, while a store is made."""
    is_one_text: bool = False
    """Whether its two training documents are the start and the end of one text."""

    @property
    def source(self) -> Source:
        return self.recipe.sources[self.name]

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache.at(self.recipe.cache_dir, self.recipe.base, self.recipe.download_bytes)

    def lent_tokenizer(self, name: str) -> Definition | None:
        """The recipe's tokenizer, for a source whose store has none of its own."""
        recipe = self.recipe
        if recipe.tokenizer is None or Vocabulary.of_store(name, self.stores[name]).has_tokenizer:
            return None
        found = define(recipe.tokenizer, recipe.folder_of("tokenizer"), self.cache.root / "reads")
        return with_tokens(found, recipe.add_tokens)

    def words_identity(self, name: str) -> list[object]:
        """JSON for all that decides the words of a source's documents besides their shards."""
        from tokenloom.words import VERSION

        lent = self.lent_tokenizer(name)
        return [VERSION, lent.fingerprint if lent else self.stores[name].manifest.tokenizer.fingerprint]

    def words(self, name: str) -> "StoreWords":
        """The words of a source's documents. Each call sets them up anew, so keep the result."""
        from tokenloom.words import StoreWords  # brings numba, which preparing does not need

        lent = self.lent_tokenizer(name)
        try:
            return StoreWords(self.stores[name], lent)
        except Unusable:
            raise
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None


@dataclass(frozen=True, kw_only=True)
class Example:
    """A document that a selection took out, beside what it matched."""

    file: str
    line: int
    text: str
    other_file: str
    other_line: int
    other_text: str
    score: float
    """How well they match, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class Removal:
    """What a selection took out of one split when the recipe was opened."""

    selection: "Selection"
    split: str
    before: StoreFiles
    """The store as the selection found it."""
    documents: int
    file: str
    line: int
    """Where the first of them came from."""
    figures: dict[str, int]
    """The numbers that `choose` returned."""
    arrays: Mapping[str, IndexArray] = field(default_factory=dict)
    """The arrays that `choose` returned. Index or slice them to read them."""

    @property
    def total(self) -> int:
        """The documents that the split had."""
        return self.before.manifest.splits[self.split].documents


class Selection(ABC):
    """Its result may depend on the documents and on `settings` alone, and not on how they lie in shards."""

    key: ClassVar[str]
    """The recipe key that asks for it."""
    cause: ClassVar[str]
    """The word by which `find` tells programs that it took a document out."""
    counts: ClassVar[tuple[str, ...]] = ()
    """The names under which it counts what it takes out."""
    key_groups: ClassVar[tuple[type[KeyGroup], ...]] = ()
    stored: ClassVar[bool] = False
    """Whether it runs when a store is made. Its keys then act at the stage `select`, and otherwise at `rows`."""
    by_source: ClassVar[bool] = False
    """Neighbours in the table that set it all run on one source before the next, which sees what they left of it."""
    moves_to: ClassVar[str | None] = None
    """The split that gets what a stored selection takes out. None removes it."""

    @abstractmethod
    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        """Those of the source's splits that it acts on. None of them if the source does not ask for it."""

    @abstractmethod
    def choose(self, scope: Scope, candidates: Candidates) -> Mapping[str, int | Array] | None:
        """Calls `candidates.take_out`. It may return numbers and arrays, which are cached for its `Removal`."""

    @abstractmethod
    def why(self, scope: Scope, split: str, shard: int, row: int) -> str | None:
        """Why it took a document out. A stored selection is also asked about those of others, and then gives None."""

    def settings(self, scope: Scope, split: str) -> Any:
        """JSON for all that decides its result besides the split's documents. By default, its keys."""
        given = scope.source.given()
        return {name: given.get(name) for group in self.key_groups for name in group.model_fields}

    def is_local(self, scope: Scope) -> bool:
        """Whether it judges each training document alone, so that workers may run it on some shards each."""
        return False

    def reads_words(self, source: Source) -> bool:
        """Whether it needs the words of documents for this source, and not just their hashes and columns."""
        return False

    def count(self, split: str) -> str:
        return self.counts[0]

    def review(self, scope: Scope, removal: Removal) -> str | None:
        """A warning about what it took out when the recipe was opened. It raises where the user has to decide."""
        return None

    def explain(self, scope: Scope, removal: Removal, shard: int, row: int) -> str | None:
        """As `why`, for a selection that needs what `choose` returned."""
        return self.why(scope, removal.split, shard, row)

    def reasons(self, scope: Scope, removal: Removal) -> Iterator[tuple[str, int, str]]:
        """(file, line, why) of what it took out when the recipe was opened, for `left_out()`. By default, nothing."""
        return iter(())

    def examples(self, scope: Scope, removal: Removal, most: int) -> list[Example]:
        """Some of the documents that it took out, each with what it matched. By default, none."""
        return []

    def listed(self, scope: Scope, narrowed: StoreFiles) -> StoreFiles:
        """May add what it took out of a source, when the recipe was opened, to that store's `left_out()`."""
        return narrowed

    def remedy(self, scope: Scope) -> str:
        """What to do if it leaves nothing to train on."""
        return f"Change {self.key}."

    def finish(self, recipe: Recipe, stores: dict[str, StoreFiles]) -> dict[str, StoreFiles]:
        """May add notes to the manifests, once it has run on all sources."""
        return stores
