"""The recipe keys of `kind: prompts`. docs/guides/prompts.md says what each one means."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tokenloom.recipe import Source
from tokenloom.recipe.key_groups import KeyGroup, Stage
from tokenloom.recipe.values import Count


class PromptKeys(KeyGroup):
    """How a record becomes a prompt."""

    stage: ClassVar[Stage] = "encode"

    prompt_as: Literal["messages", "text"] = "messages"
    system: str | None = None
    images: Literal["error", "drop"] = "error"


class PromptRunKeys(KeyGroup):
    """How prompts make up a step."""

    stage: ClassVar[Stage] = "run"

    repeats: Annotated[Count, Field(le=4096)] = 1


class PromptSource(Source, PromptKeys):
    """A source with the defaults of these keys filled in."""
