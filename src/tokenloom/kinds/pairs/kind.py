"""The entry of kind: pairs in the table of kinds."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.keys import ChatSource, ConversationKeys
from tokenloom.kinds.chat.kind import Chat, role_finder
from tokenloom.kinds.content import Content
from tokenloom.kinds.display import Display
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.recipe import Recipe, Source
from tokenloom.store.serving import Serving
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Definition

if TYPE_CHECKING:
    from tokenloom.batch.shape import BatchShape
    from tokenloom.order.layout import Documents
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.vocabulary import Vocabulary


class PairDisplay(Display):
    """Rows of tokens with two sides."""

    documents = "pairs"
    measured = "pairs, by their longer side"

    def batch_size(self, rows: str, seq_len: int) -> str:
        return f"{rows} x 2 x {seq_len:,}"

    def rows(self, seq_len: int) -> str:
        return f"pairs of up to {seq_len:,} tokens a side"


class Pairs(Kind):
    """Two conversations with one prompt, of which one is preferred."""

    name = "pairs"
    roles = tuple(role for role in field_names.CHAT if role not in ("completion", "label", "reasoning"))
    key_groups = (ConversationKeys,)
    display = PairDisplay()
    wins_over = ("chat",)
    batches = "pairs"
    as_sequences = "For the chosen side of pairs alone, set kind: chat."

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        finder = role_finder(source)
        return lambda record: (found := finder.find(record)).is_chat and found.is_pair

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.pairs.encoder import PairsEncoder

        keys = ChatSource.read(source)
        if keys.loss == "all":
            raise TokenloomError("loss: all would train the prompt of a pair. Use assistant or last.")
        if keys.overflow == "turns":
            raise TokenloomError(
                "overflow: turns would cut off the answers that a pair compares. Use drop or truncate."
            )
        encoder = PairsEncoder(keys, definition, base, first)
        if source.kind is None:
            encoder.notes.append("The records are read as pairs. To train on the chosen side alone, set kind: chat.")
        return encoder

    def ungrouping_key(self, source: Source) -> str | None:
        return Chat().ungrouping_key(source)

    def compact(self, shard: Shard, kept: Array) -> dict[str, Array]:
        return Chat().compact(shard, kept)

    def content(self, shard: Shard, shared: bool) -> Content:
        if not shared:
            return Chat().content(shard, shared)
        offsets = shard.checked("offsets")
        chosen = shard.checked("divide")
        return Content.of_parts(offsets, np.column_stack([chosen, np.diff(offsets) - chosen]))

    def templates(self, source: Source, definition: Definition, base: Path) -> tuple[str, dict[str, str]]:
        return Chat().templates(source, definition, base)

    def serving(self, source: Source, definition: Definition, base: Path) -> Serving:
        return Chat().serving(source, definition, base)

    def shape(self) -> "type[BatchShape]":
        from tokenloom.kinds.pairs.shape import PairShape

        return PairShape

    def for_order(self, recipe: Recipe) -> Recipe:
        return recipe.model_copy(update={"share_of": "rows"})

    def layout_options(
        self, source: Source, training: bool, augment: bool, vocabulary: "Vocabulary | None"
    ) -> "LayoutOptions":
        from tokenloom.kinds.pairs.layout import PairOptions

        if source.objective is not None:
            raise TokenloomError('"objective" means nothing to kind: pairs. Remove it.')
        for key, value in source.given().items():
            if key in ("layout", "isolate", "crop") or (key == "overflow" and value == "split"):
                raise TokenloomError(f"a pair is one row, so {key}: {value} cannot be. Remove it.")
        return PairOptions("pairs", True, source.overflow or "drop")

    def row_lengths(self, index: "Documents", documents: Ints) -> Ints:
        chosen = index.column("divide", documents)
        return np.maximum(chosen, index.spans(documents)[1] - chosen)
