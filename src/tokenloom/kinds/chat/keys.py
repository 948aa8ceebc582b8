"""The source keys of conversations. docs/reference/recipe.md says what each one means."""

import datetime
from typing import Any, ClassVar, Literal

from tokenloom.recipe import Source
from tokenloom.recipe.key_groups import KeyGroup, Stage
from tokenloom.recipe.values import Text


class ConversationKeys(KeyGroup):
    """How a conversation is rendered, masked and held out. Pairs have these too."""

    stage: ClassVar[Stage] = "encode"

    template: Text | None = None
    template_args: dict[str, Any] | None = None
    date: datetime.date | None = None
    system: str | None = None
    loss: Literal["assistant", "last", "all"] = "assistant"
    images: Literal["error", "drop"] = "error"
    reasoning: Literal["keep", "drop"] = "keep"
    holdout_by: Literal["prompt", "conversation"] = "prompt"


class ChatKeys(KeyGroup):
    """How conversations are divided into documents."""

    stage: ClassVar[Stage] = "encode"

    per_turn: bool = False


class ChatSource(Source, ChatKeys, ConversationKeys):
    """A source with the defaults of these keys filled in."""
