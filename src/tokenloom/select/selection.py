"""What a selection is: a rule that takes documents out of a split, and can say why it took each."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from tokenloom.kinds.kind import Kind
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.select.fates import Candidates
from tokenloom.store.files import StoreFiles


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
    """What `choose` returned."""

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
    moves_to: ClassVar[str | None] = None
    """The split that gets what a stored selection takes out. None removes it."""

    @abstractmethod
    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        """Those of the source's splits that it acts on. None of them if the source does not ask for it."""

    @abstractmethod
    def choose(self, scope: Scope, candidates: Candidates) -> Mapping[str, int] | None:
        """Calls `candidates.take_out`. It may return figures for `review`."""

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

    def count(self, split: str) -> str:
        return self.counts[0]

    def review(self, scope: Scope, removal: Removal) -> str | None:
        """A warning about what it took out when the recipe was opened. It raises where the user has to decide."""
        return None

    def listed(self, scope: Scope, narrowed: StoreFiles) -> StoreFiles:
        """May add what it took out of a source, when the recipe was opened, to that store's `left_out()`."""
        return narrowed

    def remedy(self, scope: Scope) -> str:
        """What to do if it leaves nothing to train on."""
        return f"Change {self.key}."

    def finish(self, recipe: Recipe, stores: dict[str, StoreFiles]) -> dict[str, StoreFiles]:
        """May add notes to the manifests, once it has run on all sources."""
        return stores
