"""The keys of a source, in groups. docs/recipe.md says what each one means."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage, key_names, kind_names, registered_groups
from tokenloom.recipe.other_tools import our_name
from tokenloom.recipe.run_keys import RunKeys
from tokenloom.recipe.values import Count, Share, Text, no_flag, with_commas


def _known_kind(name: str) -> str:
    if name not in kind_names():
        raise ValueError(f"should be one of {', '.join(kind_names())} (got {name!r:.80})")
    return name


class Crop(Keys):
    """Drops the start of some rows at random."""

    probability: Share
    min_remaining: Count = 8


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


class InputKeys(KeyGroup):
    """Where the data is. A source has exactly one of these."""

    stage: ClassVar[Stage] = "input"

    files: Text | list[Text] | dict[str, Text | list[Text]] | None = None
    records: Any = None
    tokens: Tokens | None = None
    store: Text | None = None
    synthetic: Count | None = None


class FileKeys(KeyGroup):
    """How files become records."""

    stage: ClassVar[Stage] = "encode"

    format: Literal["jsonl", "json", "parquet", "csv", "tsv", "text"] | None = None
    document: Literal["file", "paragraph", "line"] = "file"
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    records_key: str | None = None


class RecordKeys(KeyGroup):
    """How records become documents, whatever their kind."""

    stage: ClassVar[Stage] = "encode"

    kind: Annotated[str, AfterValidator(_known_kind)] | None = None
    fields: dict[str, Annotated[str | None, BeforeValidator(with_commas)]] | None = None
    bos: bool | int | str | None = None
    eos: bool | int | str | None = None
    special_tokens: Literal["text", "parse"] = "text"
    unknown_tokens: Literal["keep"] | None = None
    where: dict[str, Any] | None = None
    on_error: Literal["stop", "skip"] = "stop"


class SelectionKeys(KeyGroup):
    """Which documents a store lists, and in which split."""

    stage: ClassVar[Stage] = "select"

    limit: Count | None = None
    dedupe: bool = False
    holdout: Annotated[float, BeforeValidator(no_flag), Field(ge=0, lt=1)] = 0
    sample: Count | None = None
    max_validation: Count | None = None


class RowKeys(KeyGroup):
    """What a source gives to batches. None of these changes its store."""

    stage: ClassVar[Stage] = "rows"

    held_out_copies: Literal["remove", "keep"] = "remove"
    layout: Literal["concat", "pack", "windows", "random"] | None = None
    isolate: bool | None = None
    crop: Crop | None = None
    overflow: Literal["split", "truncate", "drop", "error"] | None = None
    share: Share | None = None


_GROUPS = (InputKeys, FileKeys, RecordKeys, SelectionKeys, RowKeys)


class Source(RowKeys, SelectionKeys, RecordKeys, FileKeys, InputKeys):
    """One source of a recipe. It also holds the keys of kinds and selections, which their groups `read`."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def added_groups(cls) -> list[type[KeyGroup]]:
        return [group for group in registered_groups() if group.stage != "run"]

    @classmethod
    def keys_at(cls, *stages: Stage) -> frozenset[str]:
        """The names of all keys that act at these stages."""
        return key_names([*_GROUPS, *cls.added_groups()], *stages)

    def given_at(self, *stages: Stage) -> dict[str, Any]:
        """Its keys that act at these stages, and are not the default."""
        names = self.keys_at(*stages) if self.model_extra else key_names(_GROUPS, *stages)
        return {name: value for name, value in self.given().items() if name in names}

    @classmethod
    def advice(cls, name: str, value: object) -> str | None:
        if name in cls.all_fields():
            # Where another tool has a key of the same name, it takes a number, and ours a map.
            return our_name(name, at_top=False) if isinstance(value, int) else None
        if name in RunKeys.all_fields() or name == "sources":
            return f'"{name}" is a key of the whole recipe. Move it to the top'
        if name in Tokens.model_fields:
            return f'"{name}" is a key of token files. Move it under tokens: {{files: ...}}'
        return our_name(name, at_top=False)

    @model_validator(mode="before")
    @classmethod
    def _is_a_map(cls, given: Any) -> Any:
        if isinstance(given, list | None):
            raise ValueError("a source is a path or a map of keys. Write {files: PATH}, or {records: LIST}")
        return given

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        inputs = list(self.given_at("input"))
        if len(inputs) != 1:
            possible = ", ".join(InputKeys.model_fields)
            raise ValueError(f"needs exactly one of {possible} (found: {', '.join(inputs) or 'none'})")
        for name in sorted(self.given_at("encode", "select")):
            if self.store is not None:
                raise ValueError(f'"{name}" was settled when the store was made. Set it in the recipe that makes it')
            if self.records is not None and name in FileKeys.model_fields:
                raise ValueError(f'"{name}" says how files are read, and has no effect on records. Remove it')
            if self.tokens is not None and name != "bos" and (name == "limit" or name not in self.given_at("select")):
                raise ValueError(f'"{name}" has no effect on token files, which are read as they are. Remove it')
            if self.synthetic is not None:
                raise ValueError(f'"{name}" has no effect on synthetic tokens. Remove it')
        return self
