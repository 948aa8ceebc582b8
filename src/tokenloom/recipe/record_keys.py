"""The keys of a source that decide what its shards hold: how files become records, and records documents."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage, kind_names
from tokenloom.recipe.values import path_as_text, with_commas
from tokenloom.user_code import FORMS


def _known_kind(name: str) -> str:
    if name not in kind_names():
        raise ValueError(f"should be one of {', '.join(kind_names())} (got {name!r:.80})")
    return name


class FileKeys(KeyGroup):
    """How files become records."""

    stage: ClassVar[Stage] = "encode"

    format: Literal["jsonl", "json", "parquet", "csv", "tsv", "text"] | None = None
    document: Literal["file", "paragraph", "line"] = "file"
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    records_key: str | None = None


class Kept(Keys):
    """One column of `keep`."""

    field: str
    per: Literal["document", "token", "target"] = "document"

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return {"field": given} if isinstance(given, str) else given


def _by_name(given: Any) -> Any:
    """A field or a list of fields keeps each under its own name."""
    names = [given] if isinstance(given, str) else given
    return {name: name for name in names} if isinstance(names, list | tuple) else given


def _column_names(columns: dict[str, Kept]) -> dict[str, Kept]:
    if "length" in columns:
        raise ValueError(
            '"length" is a document\'s number of tokens. Keep the field under another name: {NAME: length}'
        )
    return columns


def one_function(given: Any) -> Any:
    """Checks the form of a user's function. It is imported only when its source is looked up."""
    given = path_as_text(given)
    if not (isinstance(given, str | Mapping | None) or callable(given)):
        raise ValueError(f"{given!r:.80} is not a function. {FORMS.rstrip('.')}")
    return given


def _functions(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return one_function(given)
    return [one_function(item) for item in given] or None


class RecordKeys(KeyGroup):
    """How records become documents, whatever their kind."""

    stage: ClassVar[Stage] = "encode"
    functions = ("map",)

    kind: Annotated[str, AfterValidator(_known_kind)] | None = None
    fields: dict[str, Annotated[str | None, BeforeValidator(with_commas)]] | None = None
    bos: bool | int | str | None = None
    eos: bool | int | str | None = None
    special_tokens: Literal["text", "parse"] = "text"
    unknown_tokens: Literal["keep"] | None = None
    where: dict[str, Any] | None = None
    map: Annotated[Any, BeforeValidator(_functions)] = None
    keep: Annotated[dict[str, Kept], BeforeValidator(_by_name), AfterValidator(_column_names)] | None = None
    on_error: Literal["stop", "skip"] = "stop"
