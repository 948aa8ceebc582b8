"""The recipe keys of kind: choices. docs/guides/choices.md says what each one means."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from tokenloom.recipe import Source
from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.record_keys import one_function
from tokenloom.recipe.values import Count, Share, path_as_text


class MaxLength(Keys):
    """The most tokens in each text of a row."""

    state: Count | None = None
    question: Count | None = None
    choice: Count | None = None


class Frozen(Keys):
    """A model that is run once over the distinct questions and choices."""

    model: Annotated[Any, BeforeValidator(path_as_text)]
    of: Annotated[frozenset[Literal["questions", "choices"]], Field(min_length=1)] = frozenset({"questions", "choices"})
    pooling: Literal["mean", "cls"] = "mean"
    pooled_only: bool = False
    takes: Literal["ids", "text"] = "ids"
    batch_size: Count = 64
    device: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if not isinstance(given, dict | Frozen):
            return {"model": given}
        return given | {"of": [given["of"]]} if isinstance(given, dict) and isinstance(given.get("of"), str) else given


class ChoiceKeys(KeyGroup):
    """How a record becomes a row."""

    stage: ClassVar[Stage] = "encode"
    functions = ("state_encoder",)

    question: str | None = None
    choices: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    answer_as: Literal["index", "number", "letter", "text"] | None = None
    state_dtype: Literal["float16", "float32", "float64", "int32", "int64"] | None = None
    state_encoder: Annotated[Any, BeforeValidator(one_function)] = None


class ChoiceRowKeys(KeyGroup):
    """How a stored row is worded, cut and thinned out."""

    stage: ClassVar[Stage] = "rows"

    labels: Any = None
    max_length: MaxLength | None = None
    choice_dropout: Share = 0


class ChoiceRunKeys(KeyGroup):
    """What holds for all sources of choices."""

    stage: ClassVar[Stage] = "run"

    encoder: Frozen | None = None
    fixed_width: bool = False


class ChoiceSource(Source, ChoiceRowKeys, ChoiceKeys):
    """A source with the defaults of these keys filled in."""
