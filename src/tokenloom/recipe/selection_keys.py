"""The keys of a source that decide which documents its store lists."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.values import Count, no_flag

Fraction = Annotated[float, BeforeValidator(no_flag), Field(ge=0, lt=1)]


class HoldoutKeys(Keys):
    """How much is held out, and the field whose equal values are held out together."""

    fraction: Fraction | None = None
    count: Count | None = None
    by: str | None = None

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if bool(self.fraction) == bool(self.count):
            raise ValueError("needs either a fraction or a count, as in {fraction: 0.1, by: author}")
        return self

    def __str__(self) -> str:
        return str(self.fraction or self.count)


def _holdout(given: Any) -> Any:
    """A whole number from 2 is a count. 1 is refused as a fraction, since it could mean either."""
    number = no_flag(given)
    if isinstance(given, dict):
        return HoldoutKeys.model_validate(given)
    if isinstance(given, HoldoutKeys | str) and number is given:
        return given
    try:
        is_count = number >= 2 and number == int(number)  # type: ignore[operator, call-overload]
    except (TypeError, OverflowError):
        return given
    return HoldoutKeys(count=given) if is_count else given


class SelectionKeys(KeyGroup):
    """Which documents a store lists, and in which split."""

    stage: ClassVar[Stage] = "select"

    limit: Count | None = None
    dedupe: bool = False
    holdout: Annotated[Fraction | HoldoutKeys, BeforeValidator(_holdout)] = 0
    sample: Count | None = None
    max_validation: Count | None = None

    @property
    def holdout_keys(self) -> HoldoutKeys:
        """`holdout` in its long form."""
        if isinstance(self.holdout, HoldoutKeys):
            return self.holdout
        return HoldoutKeys.model_construct(fraction=self.holdout or None)
