"""The entry of kind: prompts in the table of kinds."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom.arrays import Array
from tokenloom.batch.run_source import Tables
from tokenloom.errors import TokenloomError
from tokenloom.kinds.content import Content
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind, TableRequest
from tokenloom.kinds.prompts.display import PromptDisplay
from tokenloom.kinds.prompts.keys import PromptKeys, PromptRunKeys, PromptSource
from tokenloom.recipe import Recipe, Source
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Definition

if TYPE_CHECKING:
    from tokenloom.batch.shape import BatchShape
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Repeats(Tables):
    """Puts `repeats` into states and the fingerprint, since it changes batches."""

    repeats: int

    @property
    def facts(self) -> dict[str, Any]:
        return {"repeats": self.repeats}


class Prompts(Kind):
    """Prompts without their answers, for a trainer that generates its own."""

    name = "prompts"
    roles = ("messages", "prompt", "system", "context", "weight")
    key_groups = (PromptKeys, PromptRunKeys)
    display = PromptDisplay()
    batches = "prompts"
    needs_seq_len = False
    serves_text = True

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        """It is never detected from records: those with an answer are chat, and those without one may be text."""
        return lambda record: False

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.prompts.encoder import PromptsEncoder

        for key in sorted({"bos", "eos"} & source.given().keys()):
            raise TokenloomError(f'"{key}" means nothing to kind: prompts, which the trainer tokenizes. Remove it.')
        for name, kept in (source.keep or {}).items():
            if kept.per != "document":
                raise TokenloomError(f'keep: "{name}" has per: {kept.per}, and prompts have no positions. Remove per.')
        return PromptsEncoder(PromptSource.read(source), definition)

    def compact(self, shard: Shard, kept: Array) -> dict[str, Array]:
        from tokenloom.kinds import own_spans

        return own_spans.compact(shard, kept)

    def content(self, shard: Shard, shared: bool) -> Content:
        from tokenloom.kinds.prompts.content import content

        return content(shard, shared)

    def shape(self) -> "type[BatchShape]":
        from tokenloom.kinds.prompts.shape import PromptShape

        return PromptShape

    def for_order(self, recipe: Recipe) -> Recipe:
        """To the order, a row is one token wide."""
        if recipe.bucket is not None:
            raise TokenloomError('"bucket" means nothing to kind: prompts. Remove it.')
        return recipe.model_copy(update={"share_of": "rows", "seq_len": 1})

    def repeats(self, recipe: Recipe) -> int:
        return PromptRunKeys.read(recipe).repeats

    def layout_options(
        self, source: Source, training: bool, augment: bool, vocabulary: "Vocabulary | None"
    ) -> "LayoutOptions":
        from tokenloom.kinds.prompts.shape import OnePromptPerRow

        for key in sorted(source.given().keys() & {"layout", "isolate", "crop", "overflow", "objective", "weigh"}):
            raise TokenloomError(f'"{key}" means nothing to kind: prompts. Remove it.')
        return OnePromptPerRow("single", True, "drop")

    def tables(self, request: TableRequest) -> Tables:
        return _Repeats(self.repeats(request.recipe))
