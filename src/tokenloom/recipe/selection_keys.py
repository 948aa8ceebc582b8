"""The keys of a source that decide which documents its store lists."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from tokenloom.recipe.key_groups import KeyGroup, Stage
from tokenloom.recipe.values import Count, no_flag


class SelectionKeys(KeyGroup):
    """Which documents a store lists, and in which split."""

    stage: ClassVar[Stage] = "select"

    limit: Count | None = None
    dedupe: bool = False
    holdout: Annotated[float, BeforeValidator(no_flag), Field(ge=0, lt=1)] = 0
    sample: Count | None = None
    max_validation: Count | None = None
