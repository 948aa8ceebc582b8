"""Every key of a recipe, with its range and default. docs/recipe.md says what each one means."""

import datetime
import itertools
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from tokenloom.errors import TokenloomError, nearest, without_secrets


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_commas(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, not {str(value).lower()}")
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?[eE][0-9]{1,2}", value):
        return Decimal(value)  # YAML reads 1e6 as text
    return value


Text = Annotated[str, BeforeValidator(_path_as_text)]
Whole = Annotated[int, BeforeValidator(_no_flag), Field(ge=0, lt=1 << 62)]
Count = Annotated[int, BeforeValidator(_no_flag), Field(ge=1, lt=1 << 62)]
Share = Annotated[float, BeforeValidator(_no_flag), Field(ge=0, le=1)]

ORIGINS = ("files", "records", "tokens", "store", "synthetic")
# The keys that act when batches are made. All others shape the store.
CHOICE_BATCH_KEYS = ("labels", "max_length", "choice_dropout")
BATCH_KEYS = frozenset({"layout", "isolate", "crop", "overflow", "share", "held_out_copies", *CHOICE_BATCH_KEYS})
_FILE_KEYS = ("format", "document", "encoding", "delimiter", "columns", "records_key")
_TOKEN_FILE_KEYS = ("bos", "dedupe", "holdout", "sample", "max_validation")
# What other tools call our keys.
_OTHER_NAMES = {
    "files": ("path", "paths", "data", "data_files", "data_path", "data_dir", "dataset", "url"),
    "share": ("weight", "weights", "ratio", "proportion", "probability", "fraction"),
    "layout": ("packing", "pack", "sample_packing"),
    "seq_len": ("max_length", "max_seq_length", "max_len", "sequence_len", "seq_length", "block_size", "cutoff_len"),
    "holdout": ("val_set_size", "val_size", "test_size", "validation_split"),
    "sources": ("datasets",),
    "steps": ("max_steps",),
    "epochs": ("num_epochs", "num_train_epochs"),
}
MOST_ROWS = 1 << 20
"""In one step, and in one bucket group. Every rank plans all of them at once."""
MOST_EPOCHS = 100_000
"""The end of each is found when a loader is made."""
DATA_SOURCE = "data"
"""The name of the source where files are given without one."""


def _is_files(value: object) -> bool:
    paths = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def written_out(sources: Any) -> Any:
    """`sources`, with a map of keys wherever only files are given."""
    if _is_files(sources):
        sources = {DATA_SOURCE: sources}
    if not isinstance(sources, dict):
        return sources
    return {name: {"files": source} if _is_files(source) else source for name, source in sources.items()}


def _our_name(name: str, at_top: bool) -> str | None:
    """Advice for a key that another tool has, with the place where ours belongs."""
    for ours, others in _OTHER_NAMES.items():
        if name.lower() in others:
            place = "at the top" if ours in Recipe.model_fields else "under sources: {NAME: ...}"
            here = at_top == (ours in Recipe.model_fields)
            values = ": pack, windows or concat" if ours == "layout" else ""
            return f'unknown key "{name}". Use "{ours}"{values}' + ("" if here else f", {place}")
    return None


class _Keys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        if cls is Source and isinstance(given, list | None):
            raise ValueError("a source is a path or a map of keys. Write {files: PATH}, or {records: LIST}")
        if cls is Recipe and isinstance(given, dict) and "sources" in given:
            given = given | {"sources": written_out(given["sources"])}
        if isinstance(given, dict):
            for name, value in given.items():
                if name in cls.model_fields and not (name == "max_length" and isinstance(value, int)):
                    continue
                of_choices = name == "max_length" and isinstance(value, dict)
                if cls in (Recipe, Source) and not of_choices and (advice := _our_name(str(name), cls is Recipe)):
                    raise ValueError(advice)
                if cls is Recipe and name in Source.model_fields:
                    raise ValueError(f'"{name}" is a key of a source. Move it under sources: {{NAME: ...}}')
                if cls is Source and name in Recipe.model_fields:
                    raise ValueError(f'"{name}" is a key of the whole recipe. Move it to the top')
                if cls is Source and name in Tokens.model_fields:
                    raise ValueError(f'"{name}" is a key of token files. Move it under tokens: {{files: ...}}')
                raise ValueError(f'unknown key "{name}". {nearest(str(name), cls.model_fields)}')
        return given

    def wrote(self, key: str) -> bool:
        """Whether the user gave this key. For some, writing even the default answers a question."""
        return key in self.model_fields_set and getattr(self, key) is not None

    def given(self) -> dict[str, Any]:
        """The keys whose values are not the default."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        # Records may be arrays, which cannot be compared with None by value.
        return {
            name: value
            for name, default in defaults.items()
            if (value := getattr(self, name)) is not None and (default is None or value != default)
        }


class Crop(_Keys):
    probability: Share
    min_remaining: Count = 8


class Phase(_Keys):
    from_step: Whole
    shares: dict[str, Share] = {}
    batch_size: Count | None = None


class MaxLength(_Keys):
    state: Count | None = None
    question: Count | None = None
    choice: Count | None = None


class Frozen(_Keys):
    model: Annotated[Any, BeforeValidator(_path_as_text)]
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


class Tokens(_Keys):
    files: Text | list[Text] | dict[str, Text | list[Text]]
    format: Literal["megatron", "llmc", "datatrove", "npy", "bin", "nanogpt", "olmo"] | None = None
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"] | None = None
    separator: Annotated[int | str, BeforeValidator(_no_flag)] | None = None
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


class Source(_Keys):
    files: Text | list[Text] | dict[str, Text | list[Text]] | None = None
    records: Any = None
    tokens: Tokens | None = None
    store: Text | None = None
    synthetic: Count | None = None

    format: Literal["jsonl", "json", "parquet", "csv", "tsv", "text"] | None = None
    document: Literal["file", "paragraph", "line"] = "file"
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    records_key: str | None = None

    kind: Literal["text", "chat", "pairs", "choices"] | None = None
    fields: dict[str, Annotated[str | None, BeforeValidator(_with_commas)]] | None = None
    bos: bool | int | str | None = None
    eos: bool | int | str | None = None
    special_tokens: Literal["text", "parse"] = "text"
    unknown_tokens: Literal["keep"] | None = None

    template: Text | None = None
    template_args: dict[str, Any] | None = None
    date: datetime.date | None = None
    system: str | None = None
    loss: Literal["assistant", "last", "all"] = "assistant"
    per_turn: bool = False
    images: Literal["error", "drop"] = "error"
    reasoning: Literal["keep", "drop"] = "keep"

    question: str | None = None
    choices: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    answer_as: Literal["index", "number", "letter", "text"] | None = None
    state_dtype: Literal["float16", "float32", "float64", "int32", "int64"] | None = None
    state_encoder: Callable[..., Any] | None = None
    labels: Any = None
    max_length: MaxLength | None = None
    choice_dropout: Share = 0

    where: dict[str, Any] | None = None
    limit: Count | None = None
    on_error: Literal["stop", "skip"] = "stop"
    dedupe: bool = False
    holdout: Annotated[float, BeforeValidator(_no_flag), Field(ge=0, lt=1)] = 0
    holdout_by: Literal["prompt", "conversation"] = "prompt"
    sample: Count | None = None
    max_validation: Count | None = None
    held_out_copies: Literal["remove", "keep"] = "remove"

    layout: Literal["concat", "pack", "windows", "random"] | None = None
    isolate: bool | None = None
    crop: Crop | None = None
    overflow: Literal["split", "truncate", "drop", "error"] | None = None
    share: Share | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        given = self.given()
        origins = [name for name in ORIGINS if name in given]
        if len(origins) != 1:
            raise ValueError(f"needs exactly one of {', '.join(ORIGINS)} (found: {', '.join(origins) or 'none'})")
        idle = sorted(given.keys() - BATCH_KEYS - set(origins))
        if idle and self.store is not None:
            raise ValueError(f'"{idle[0]}" was settled when the store was made. Set it in the recipe that makes it')
        if self.records is not None and (idle := [name for name in _FILE_KEYS if name in given]):
            raise ValueError(f'"{idle[0]}" says how files are read, and has no effect on records. Remove it')
        if self.tokens is not None and (unused := [name for name in idle if name not in _TOKEN_FILE_KEYS]):
            raise ValueError(f'"{unused[0]}" has no effect on token files, which are read as they are. Remove it')
        if idle and self.synthetic is not None:
            raise ValueError(f'"{idle[0]}" has no effect on synthetic tokens. Remove it')
        return self


class Recipe(_Keys):
    """A checked recipe. Takes the keys of a recipe file as arguments; paths are relative to the working folder."""

    tokenizer: Annotated[Any, BeforeValidator(_path_as_text)] = None
    sources: Annotated[dict[str, Source], Field(min_length=1)]
    seq_len: Annotated[Count, Field(le=1 << 26)] | None = None
    batch_size: Count | None = None
    seed: Annotated[int, BeforeValidator(_no_flag)] = 0
    epochs: Count | None = None
    steps: Count | Literal["forever"] | None = None
    drop_last: bool = False
    shuffle: bool | Literal["blocks"] = True
    bucket: Count | None = None
    share_of: Literal["targets", "rows"] = "targets"
    phases: tuple[Phase, ...] = ()
    skip_steps: frozenset[Whole] = frozenset()
    encoder: Frozen | None = None
    fixed_width: bool = False
    order_version: Literal[1, 2] = 2
    cache_dir: Text | None = None
    download_bytes: Annotated[Count, Field(ge=1 << 20)] | None = None
    shard_bytes: Annotated[Count, Field(ge=64)] = 64 << 20

    model_config = ConfigDict(defer_build=False)

    _base: Path = PrivateAttr(default_factory=Path.cwd)
    _file: Path | None = PrivateAttr(default=None)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise TokenloomError(_explain(error, keys)) from None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("epochs and steps both give the length of the run. Keep one")
        if self.phases and self.steps is None:
            raise ValueError("phases need steps. Set steps to a number or to forever")
        for before, phase in itertools.pairwise(self.phases):
            if phase.from_step <= before.from_step:
                raise ValueError(f"phases: from_step must rise, but {phase.from_step} follows {before.from_step}")
        for name in itertools.chain.from_iterable(phase.shares for phase in self.phases):
            if name not in self.sources:
                raise ValueError(f'phases: no source is named "{name}". {nearest(name, self.sources)}')
            if self.sources[name].share is None:
                raise ValueError(f'phases: "{name}" is in the pool. Give it a share of its own, 0 if it starts later')
        if "" in self.sources:
            raise ValueError("sources: a name is empty. Give each source a name")
        return self

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        sizes = {"batch_size": self.batch_size}
        sizes |= {f"phases.{number}.batch_size": phase.batch_size for number, phase in enumerate(self.phases)}
        for place, size in sizes.items():
            if size is not None and size > MOST_ROWS:
                raise ValueError(
                    f"{place}: a step has at most {MOST_ROWS:,} rows (got {size:,}). If that is a number of tokens, "
                    "divide it by seq_len"
                )
        if self.epochs is not None and self.epochs > MOST_EPOCHS:
            raise ValueError(
                f"epochs: a run has at most {MOST_EPOCHS:,} (got {self.epochs:,}). For a longer one, replace epochs "
                "with steps: forever, or with a number of steps"
            )
        return self

    def ordered(self) -> list[tuple[str, Source]]:
        """The sources in the byte order of their names."""
        return sorted(self.sources.items(), key=lambda item: item[0].encode(errors="surrogatepass"))


def _explain(error: ValidationError, keys: dict[str, Any]) -> str:
    """The first mistake as one sentence. A value that fits no member of a union is reported once, with all of them."""
    found = [(_place(problem["loc"], problem["type"], keys), problem) for problem in error.errors()]
    place, first = found[0]
    prefix = f"{place}: " if place else ""
    if first["type"] == "value_error":
        text = str(first["ctx"]["error"])
        return prefix + text + ("" if text[-1] in ".?" else ".")
    if first["type"] == "missing":
        return f"{prefix}this key is required. Add it."
    wishes = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for at, problem in found if at == place)
    wish = ", or ".join(w.split(" or instance of")[0].split(", unable to")[0] for w in wishes)
    verb = "should be " if first["msg"].startswith("Input should be ") else ""
    return f"{prefix}{verb}{wish} (got {without_secrets(repr(first['input'])):.80})."


def _place(steps: tuple[int | str, ...], problem: str, value: Any) -> str:
    """The dotted path to a value, without the names that pydantic adds for the members of a union."""
    path = []
    for step in steps:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list | tuple) and isinstance(step, int)):
            value = value[step]  # type: ignore[index]
            path.append(str(step))
    return ".".join([*path, str(steps[-1])] if problem == "missing" else path)
