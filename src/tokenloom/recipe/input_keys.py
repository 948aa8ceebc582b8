"""The keys of a source that say where its data is."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage
from tokenloom.recipe.synthetic_keys import SyntheticKeys
from tokenloom.recipe.values import Count, Text, no_flag


class Tokens(Keys):
    """Token files that another tool wrote."""

    files: Text | list[Text] | dict[str, Text | list[Text]]
    format: Literal["megatron", "llmc", "datatrove", "npy", "bin", "nanogpt", "olmo"] | None = None
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"] | None = None
    separator: Annotated[int | str, BeforeValidator(no_flag)] | None = None
    separator_at: Literal["start", "end"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, Tokens) or (isinstance(given, dict) and given.keys() & cls.model_fields.keys()):
            return given
        return {"files": given}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.separator_at is not None and self.separator is None:
            raise ValueError("separator_at needs a separator. Set one, or remove it")
        return self


def _not_empty(stores: str | list[str] | None) -> str | list[str] | None:
    if stores == []:
        raise ValueError("the list is empty. Name at least one store")
    return stores


class InputKeys(KeyGroup):
    """Where the data is. A source has exactly one of these."""

    stage: ClassVar[Stage] = "input"

    files: Text | list[Text] | dict[str, Text | list[Text]] | None = None
    records: Any = None
    tokens: Tokens | None = None
    store: Annotated[Text | list[Text] | None, AfterValidator(_not_empty)] = None
    synthetic: Count | SyntheticKeys | None = None

    @property
    def synthetic_keys(self) -> SyntheticKeys | None:
        """`synthetic` in its long form."""
        if isinstance(self.synthetic, int):
            return SyntheticKeys.model_construct(tokens=self.synthetic)
        return self.synthetic
