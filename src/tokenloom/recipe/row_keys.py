"""The keys of a source that act on a finished store, when batches are made."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.values import Count, Share, name_of_value, no_flag


class Crop(Keys):
    """Drops the start of some rows at random."""

    probability: Share
    min_remaining: Count = 8


MOST_REPEATS = 1000
Times = Annotated[float, BeforeValidator(no_flag), Field(ge=0, le=MOST_REPEATS)]


def _named_by_text(given: Any) -> Any:
    """A column's values may be numbers or flags, which are read again from their text."""
    return {name_of_value(value): item for value, item in given.items()} if isinstance(given, dict) else given


class RepeatBy(Keys):
    """How often each document is repeated, by its value in a column. Without `times`, the value says."""

    by: str
    times: Annotated[dict[str, Times], BeforeValidator(_named_by_text)] | None = None


class RowKeys(KeyGroup):
    """What a source gives to batches. None of these changes its store."""

    stage: ClassVar[Stage] = "rows"

    held_out_copies: Literal["remove", "keep"] = "remove"
    select: dict[str, Any] | None = None
    repeat: Times | RepeatBy | None = None
    group_by: str | None = None
    layout: Literal["concat", "pack", "windows", "random"] | None = None
    isolate: bool | None = None
    crop: Crop | None = None
    overflow: Literal["split", "truncate", "drop", "error"] | None = None
    share: Share | Annotated[dict[str, Share], BeforeValidator(_named_by_text)] | None = None
