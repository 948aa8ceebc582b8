"""A checked recipe: the keys of the run, and its sources."""

import itertools
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe.explain import explain
from tokenloom.recipe.other_tools import our_name
from tokenloom.recipe.phases import check_rising
from tokenloom.recipe.run_keys import RunKeys
from tokenloom.recipe.source import Source

MOST_ROWS = 1 << 20
"""In one step, and in one bucket group. Every rank plans all of them at once."""
MOST_EPOCHS = 100_000
"""The end of each is found when a loader is made."""
RUN_LENGTHS = ("epochs", "steps", "total_tokens")
"""The keys that say how long a run is."""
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


class Recipe(RunKeys):
    """A checked recipe. Takes the keys of a recipe file as arguments; paths are relative to the working folder."""

    sources: Annotated[dict[str, Source], Field(min_length=1)]

    model_config = ConfigDict(defer_build=False, extra="allow")

    _base: Path = PrivateAttr(default_factory=Path.cwd)
    _file: Path | None = PrivateAttr(default=None)
    _inherited: dict[tuple[str, ...], Path] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise TokenloomError(explain(error, keys)) from None

    @property
    def base(self) -> Path:
        """The folder to which its paths are relative."""
        return self._base

    @property
    def file(self) -> Path | None:
        """The file that it was read from."""
        return self._file

    @property
    def inherited(self) -> dict[tuple[str, ...], Path]:
        """The file of each key that came through `extends`, under (KEY,) or ("sources", NAME, KEY)."""
        return self._inherited

    def folder_of(self, key: str, source: str | None = None) -> Path:
        """The folder to which the paths in a key of the run, or of a source, are relative."""
        file = self._inherited.get((key,) if source is None else ("sources", source, key))
        return self._base if file is None else file.parent

    def read_from(self, base: Path, file: Path | None, inherited: dict[tuple[str, ...], Path]) -> Self:
        """Notes where it was written, and returns itself."""
        self._base = base
        self._file = file
        self._inherited = inherited
        return self

    @classmethod
    def advice(cls, name: str, value: object) -> str | None:
        if name in cls.all_fields():
            return None
        if name == "extends":
            return "extends is read from a file or a dict. Give one of those in place of a Recipe"
        moved = f'"{name}" is a key of a source. Move it under sources: {{NAME: ...}}'
        if name in Source.all_fields():
            return moved if isinstance(value, dict) else our_name(name, at_top=True) or moved
        return our_name(name, at_top=True)

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, dict) and "sources" in given:
            return given | {"sources": written_out(given["sources"])}
        return given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len(given := [key for key in RUN_LENGTHS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both give the length of the run. Keep one")
        has_end = isinstance(self.steps, int) or self.total_tokens is not None
        if any(phase.shapes_order for phase in self.phases) and not has_end and self.steps is None:
            raise ValueError("phases need steps or total_tokens. Set one to a number, or steps to forever")
        if not has_end and any(phase.from_part or isinstance(phase.ramp, str) for phase in self.phases):
            raise ValueError("phases: a percentage needs a run that ends. Set steps or total_tokens to a number")
        check_rising(self.phases)
        for name in itertools.chain.from_iterable(phase.shares for phase in self.phases):
            if name in self.sources and self.sources[name].share is None:
                raise ValueError(f'phases: "{name}" is in the pool. Give it a share of its own, 0 if it starts later')
        # A source whose last share is 0 may have been removed from a run under way. Its state will tell.
        for name, share in {name: share for phase in self.phases for name, share in phase.shares.items()}.items():
            if share and name not in self.sources and not self._may_be_a_group(name):
                raise ValueError(f'phases: no source is named "{name}". {nearest(name, self.sources)}')
        if self.max_passes is not None and not has_end:
            raise ValueError("max_passes needs a run that ends. Set steps or total_tokens to a number")
        for key in ("temperature", "max_passes"):
            if key in self.given() and not self._has_auto_share():
                raise ValueError(f"{key} acts on sources with share: auto, and there are none. Set one, or remove it")
        for length in (self.seq_len, self.max_seq_len, *(phase.seq_len for phase in self.phases)):
            if length is not None and length % self.align:
                raise ValueError(f"seq_len ({length}) must be a multiple of align ({self.align}). Change one of them")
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

    def _has_auto_share(self) -> bool:
        given = [*(source.share for source in self.sources.values()), *(phase.shares for phase in self.phases)]
        return any("auto" in (one.values() if isinstance(one, dict) else [one]) for one in given)

    def _may_be_a_group(self, name: str) -> bool:
        """Which groups there are is known only once the stores are open."""
        return any(source.group_by and name.startswith(f"{own}/") for own, source in self.sources.items())

    def ordered(self) -> list[tuple[str, Source]]:
        """The sources in the byte order of their names."""
        return sorted(self.sources.items(), key=lambda item: item[0].encode(errors="surrogatepass"))
