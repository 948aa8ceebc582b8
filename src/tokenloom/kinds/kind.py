"""What a kind is: its keys, how it is detected, its encoder, its layout and batch shape, and how it is displayed.

A kind's module is imported on every start, so it imports its encoder and its shape only when they are asked for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenloom.batch.run_source import Tables
from tokenloom.kinds.content import Content
from tokenloom.kinds.display import Display
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.store.serving import Serving

if TYPE_CHECKING:
    from tokenloom.arrays import Array, Ints
    from tokenloom.batch.shape import BatchShape
    from tokenloom.cache.cache import Cache
    from tokenloom.kinds.encoder import Encoder
    from tokenloom.order.layout import Documents
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.files import StoreFiles
    from tokenloom.store.shard import Shard
    from tokenloom.store.vocabulary import Vocabulary
    from tokenloom.tokenizer import Definition

SEQUENCES = "tokens"
"""The batches of the kinds whose rows are one token sequence each."""


@dataclass(frozen=True, kw_only=True)
class TableRequest:
    """What a kind has at hand to open the tables of one source."""

    name: str
    recipe: Recipe
    files: "StoreFiles"
    cache: "Cache"
    build: bool
    """Whether a costly table may be built here."""
    progress: Callable[..., Any]
    """Makes a progress bar from a title and a total."""
    shared: dict[str, Any]
    """The same dict for all sources of the recipe."""


class Kind(ABC):
    """The defaults are those of documents that become rows of tokens. A method's errors get the source's name later."""

    name: ClassVar[str]
    roles: ClassVar[tuple[str, ...]]
    """What `fields` may name."""
    key_groups: ClassVar[tuple[type[KeyGroup], ...]] = ()
    """The recipe keys that it takes besides those of every kind."""
    display: ClassVar[Display] = Display()

    # From records to a store.

    wins_over: ClassVar[tuple[str, ...]] = ()
    """The kinds that give way to it where a record matches both."""
    all_tokens_in_shards: ClassVar[bool] = True
    """False if its tables have tokens too, so that a shard's counts alone do not show how much is lost."""
    headerless_tables: ClassVar[bool] = False
    """Whether a table without a header may be read as lettered options and an answer."""

    @abstractmethod
    def matcher(self, source: Source) -> Callable[[Any], bool]:
        """A test of whether a record looks like this kind. It raises BadRecord for one that shows nothing."""

    @abstractmethod
    def encoder(self, source: Source, definition: "Definition", base: Path, first: list[Any]) -> "Encoder":
        """`first` are some of the source's first records, from which its fields may be detected."""

    def settings(self, source: Source, definition: "Definition", base: Path) -> dict[str, Any]:
        """JSON for those of its keys whose values do not say all that decides a shard. Called for every source."""
        return {}

    def ungrouping_key(self, source: Source) -> str | None:
        """Where different documents are held out together because they start alike, the line that would part them."""
        return None

    def compact(self, shard: "Shard", kept: "Array") -> "dict[str, Array]":
        """For the flagged documents: its arrays that neither are listed columns nor have a row for each document."""
        return {}

    def content(self, shard: "Shard", shared: bool) -> Content:
        """Where its documents' text lies. Unless `shared`, without what documents have in common by design."""
        return Content.of_all_tokens(shard.checked("offsets"))

    def templates(self, source: Source, definition: "Definition", base: Path) -> tuple[str, dict[str, str]] | None:
        """If it renders records: the name of the template, and its text for each use."""
        return None

    def serving(self, source: Source, definition: "Definition", base: Path) -> Serving | None:
        """The template and the stops of its documents, or None if the tokenizer alone tells them."""
        from tokenloom.kinds.encoder import frame_id

        if isinstance(source.eos, bool | None) or (stop := frame_id("eos", source.eos, definition)) is None:
            return None
        return Serving(stops=[stop])

    # From a store to batches.

    batches: ClassVar[str] = SEQUENCES
    """The name of its batches. Kinds with the same one can be mixed."""
    as_sequences: ClassVar[str | None] = None
    """For a kind with other batches: how to read its records as rows of tokens."""
    needs_seq_len: ClassVar[bool] = True
    serves_text: ClassVar[bool] = False
    """Whether its batches hold text, which the trainer renders and tokenizes in its own way."""
    default_layout: ClassVar[str] = "pack"
    default_overflow: ClassVar[str] = "drop"
    has_turns: ClassVar[bool] = False
    """Whether its encoder stores where answers end, if the source has `overflow: turns`."""

    def shape(self) -> "type[BatchShape]":
        from tokenloom.batch.sequences import Sequences

        return Sequences

    def for_order(self, recipe: Recipe) -> Recipe:
        """The recipe as the order is to see it."""
        if any(source.objective for source in recipe.sources.values()):
            from tokenloom.objectives.options import check_one_batch

            check_one_batch(recipe)
        return recipe

    def repeats(self, recipe: Recipe) -> int:
        """How many times a batch has each row of its step."""
        return 1

    def layout_options(
        self, source: Source, training: bool, augment: bool, vocabulary: "Vocabulary | None"
    ) -> "LayoutOptions":
        from tokenloom.order.layouts import layout_options

        if source.objective is not None:
            from tokenloom.objectives.options import objective_options

            return objective_options(source, vocabulary)
        return layout_options(source, self.default_layout, self.default_overflow, training, augment)

    def row_lengths(self, index: "Documents", documents: "Ints") -> "Ints":
        """The tokens of each document that have to fit in one row."""
        return index.spans(documents)[1]

    def upgrade_state(self, state: Any, facts: Mapping[str, Mapping[str, Any]]) -> Any:
        """Migrates what an earlier release's state records of its sources, whose present `facts` these are."""
        return state

    def has_costly_tables(self, recipe: Recipe) -> bool:
        """Whether a store in the cache is not yet enough for a hit."""
        return False

    def tables(self, request: TableRequest) -> Tables:
        return Tables()
