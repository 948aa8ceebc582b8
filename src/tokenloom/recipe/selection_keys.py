"""The keys of a source that decide which documents its store lists."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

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


def _rounded(threshold: float) -> float:
    """To millionths, so that it is compared in whole numbers."""
    return round(threshold, 6)


class NearKeys(Keys):
    """The Jaccard similarity of their shingles from which two documents are near-copies."""

    threshold: Annotated[float, BeforeValidator(no_flag), Field(ge=0.1, le=1), AfterValidator(_rounded)] = 0.8

    def __str__(self) -> str:
        return f"{{threshold: {self.threshold}}}" if self.wrote("threshold") else "near"


def _dedupe(given: Any) -> Any:
    if isinstance(given, dict) or given == "near":
        return NearKeys.model_validate({} if given == "near" else given)
    try:
        return given if isinstance(given, NearKeys) else TypeAdapter(bool).validate_python(given)
    except ValidationError:
        raise ValueError(f"should be true, false, near, or a map like {{threshold: 0.8}} (got {given!r:.80})") from None


def _source_names(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"takes the name of a source, or a list of names (got {given!r:.80})")
    if not names:
        raise ValueError("the list is empty. Name a source, or remove the key")
    return tuple(sorted(set(names)))


class AgainstKeys(KeyGroup):
    """The sources whose documents this one does not repeat."""

    stage: ClassVar[Stage] = "rows"

    dedupe_against: Annotated[tuple[str, ...] | None, BeforeValidator(_source_names)] = None


class SelectionKeys(KeyGroup):
    """Which documents a store lists, and in which split."""

    stage: ClassVar[Stage] = "select"

    limit: Count | None = None
    dedupe: Annotated[bool | NearKeys, BeforeValidator(_dedupe)] = False
    holdout: Annotated[Fraction | HoldoutKeys, BeforeValidator(_holdout)] = 0
    sample: Count | None = None
    max_validation: Count | None = None

    @property
    def near(self) -> NearKeys | None:
        """`dedupe`, if it removes near-copies. It then acts when the recipe is opened."""
        return self.dedupe if isinstance(self.dedupe, NearKeys) else None

    @property
    def holdout_keys(self) -> HoldoutKeys:
        """`holdout` in its long form."""
        if isinstance(self.holdout, HoldoutKeys):
            return self.holdout
        return HoldoutKeys.model_construct(fraction=self.holdout or None)
