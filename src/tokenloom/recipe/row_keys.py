"""The keys of a source that act on a finished store, when batches are made."""

from typing import ClassVar, Literal

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.values import Count, Share


class Crop(Keys):
    """Drops the start of some rows at random."""

    probability: Share
    min_remaining: Count = 8


class RowKeys(KeyGroup):
    """What a source gives to batches. None of these changes its store."""

    stage: ClassVar[Stage] = "rows"

    held_out_copies: Literal["remove", "keep"] = "remove"
    layout: Literal["concat", "pack", "windows", "random"] | None = None
    isolate: bool | None = None
    crop: Crop | None = None
    overflow: Literal["split", "truncate", "drop", "error"] | None = None
    share: Share | None = None
