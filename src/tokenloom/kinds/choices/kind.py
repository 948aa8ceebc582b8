"""The entry of kind: choices in the table of kinds."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom.arrays import Array
from tokenloom.batch.run_source import Tables
from tokenloom.errors import TokenloomError
from tokenloom.kinds import field_names
from tokenloom.kinds.choices.display import ChoiceDisplay
from tokenloom.kinds.choices.keys import ChoiceKeys, ChoiceRowKeys, ChoiceRunKeys, ChoiceSource
from tokenloom.kinds.content import Content
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind, TableRequest
from tokenloom.recipe import Recipe, Source
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Definition

if TYPE_CHECKING:
    from tokenloom.batch.shape import BatchShape
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.vocabulary import Vocabulary


class Choices(Kind):
    """A state, a question, some choices, and what is known of the answer."""

    name = "choices"
    roles = (*field_names.CHOICES, "weight")
    key_groups = (ChoiceKeys, ChoiceRowKeys, ChoiceRunKeys)
    display = ChoiceDisplay()
    wins_over = ("chat", "pairs")
    all_tokens_in_shards = False
    headerless_tables = True
    batches = "choices"
    needs_seq_len = False

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        from tokenloom.kinds.choices.roles import find_roles, lifted

        def matches(record: Any) -> bool:
            found = find_roles(lifted(record), {}, False)
            return found.has_choices and bool(found.fields.keys() & {"question", "state"})

        return matches

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.choices.encoder import ChoicesEncoder

        for key in sorted({"bos", "eos"} & source.given().keys()):
            raise TokenloomError(f'"{key}" means nothing to kind: choices, whose texts the tokenizer wraps. Remove it.')
        return ChoicesEncoder(ChoiceSource.read(source), definition, first)

    def compact(self, shard: Shard, kept: Array) -> dict[str, Array]:
        from tokenloom.kinds.choices.compact import compact

        return compact(shard, kept)

    def content(self, shard: Shard, shared: bool) -> Content:
        from tokenloom.kinds.choices.content import content

        return content(shard, shared)

    def shape(self) -> "type[BatchShape]":
        from tokenloom.kinds.choices.shape import ChoiceShape

        return ChoiceShape

    def for_order(self, recipe: Recipe) -> Recipe:
        """To the order, a row is one token wide."""
        if recipe.bucket is not None:
            raise TokenloomError('"bucket" means nothing to kind: choices. Remove it.')
        return recipe.model_copy(update={"share_of": "rows", "seq_len": 1})

    def layout_options(
        self, source: Source, training: bool, augment: bool, vocabulary: "Vocabulary | None"
    ) -> "LayoutOptions":
        from tokenloom.kinds.choices.dropout import ChoiceOptions

        for key in sorted(source.given().keys() & {"layout", "isolate", "crop", "overflow", "objective"}):
            raise TokenloomError(f'"{key}" means nothing to kind: choices. Remove it.')
        dropout = ChoiceRowKeys.read(source).choice_dropout if training and augment else 0
        return ChoiceOptions("single", True, "truncate", dropout=dropout)

    def upgrade_state(self, state: Any, facts: Mapping[str, Mapping[str, Any]]) -> Any:
        from tokenloom.kinds.choices.tables.old_states import upgrade_state

        return upgrade_state(state, facts)

    def has_costly_tables(self, recipe: Recipe) -> bool:
        return ChoiceRunKeys.read(recipe).encoder is not None

    def tables(self, request: TableRequest) -> Tables:
        from tokenloom.kinds.choices.tables.frozen import FrozenEncoder
        from tokenloom.kinds.choices.tables.source import ChoiceTables

        keys = ChoiceRunKeys.read(request.recipe).encoder
        if keys is not None and "encoder" not in request.shared:
            progress = functools.partial(request.progress, "encoder", in_bytes=False)
            request.shared["encoder"] = FrozenEncoder(
                keys, request.recipe.folder_of("encoder"), request.cache.root / "reads", progress
            )
        return ChoiceTables(request, request.shared.get("encoder"))
