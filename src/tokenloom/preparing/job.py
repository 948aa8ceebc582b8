"""One source to prepare: its inputs, its settings, and the key that they give its store."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloom.cache.cache import Cache
from tokenloom.cache.explain_miss import SourceHistory
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.kinds.kind import Kind
from tokenloom.preparing.inputs import Input, Reader
from tokenloom.recipe import Recipe, Source
from tokenloom.storage.location import Location
from tokenloom.store.external_tokens import ExternalTokens
from tokenloom.store.manifest import Manifest, TokenizerInfo
from tokenloom.store.serving import Serving
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Definition

if TYPE_CHECKING:  # a warm start needs none of these
    from tokenloom.preparing.pipeline import BuildContext, Pipeline
    from tokenloom.preparing.tasks import Task
    from tokenloom.store.verify import Verifier


@dataclass(frozen=True, kw_only=True)
class TokenFacts:
    """The fields of a manifest that say what its tokens are."""

    dtype: Any
    masked: bool
    bos_id: int | None
    tokenizer: TokenizerInfo
    engine: str
    notes: list[str]
    serving: Serving | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    """A source whose inputs have been found and identified. Making one is all that a hit costs."""

    name: str
    recipe: Recipe
    cache: Cache
    definition: Definition
    reader: Reader
    inputs: dict[str, list[Input]]
    """Those of each split."""
    encoding: dict[str, Any]
    """What decides the shards, besides the inputs."""
    selection: dict[str, Any]
    """What decides which of their documents go to which split."""
    notes: list[str] = field(default_factory=list)
    """The files beside its inputs that are taken for notes, such as a README, and not read."""

    @property
    def source(self) -> Source:
        return self.recipe.sources[self.name]

    @functools.cached_property
    def key(self) -> str:
        """The name of its store in the cache."""
        contents = {split: [item.content for item in items] for split, items in self.inputs.items()}
        try:
            return digest(self.encoding, self.selection, contents)
        except TypeError as error:
            raise TokenloomError(f'Source "{self.name}": {error}. Use text, numbers and lists in its keys.') from None

    @property
    def path(self) -> Location:
        """Where its store is, or will be."""
        return self.cache.store(self.key)

    @property
    def all_inputs(self) -> list[Input]:
        return list(itertools.chain.from_iterable(self.inputs.values()))

    @property
    def history(self) -> SourceHistory:
        """For saying why the source is a miss."""

        def files() -> dict[str, list[str]]:
            return {item.name: [split, item.content] for split, items in self.inputs.items() for item in items}

        recipe = self.recipe.file or self.recipe.base
        return SourceHistory(self.cache, recipe, self.name, self.key, self.encoding | self.selection, files)

    @property
    @abstractmethod
    def kind(self) -> Kind:
        """The kind of its documents."""

    @abstractmethod
    def plan_tasks(self) -> list["Task"]:
        """Divides the work into tasks, in the order of their shards in the store."""

    @abstractmethod
    def pipeline(self, tasks: list["Task"], context: "BuildContext") -> "Pipeline[Any]":
        """Starts what will fill the shards of these tasks."""

    @abstractmethod
    def token_facts(self, shards: list[tuple["Task", Shard]], engines: set[str]) -> TokenFacts:
        """Describes the tokens for the manifest, and publishes the tokenizer. `shards` is `Survey.telling`."""

    @abstractmethod
    def for_cluster(self) -> "Job | None":
        """A small copy with which other machines can run its tasks, or None if they cannot."""

    def check_unchanged(self, task: "Task") -> None:
        """Raises if one of the task's files has changed since it was identified."""
        for item in task.inputs:
            if item.file:
                item.file.check_unchanged()

    def external_tokens(self, manifest: Manifest) -> list[ExternalTokens] | None:
        """Where each shard's tokens are, if they are not in the shard."""
        return None

    def verify_external_tokens(self, verifier: "Verifier") -> None:  # noqa: B027 (most stores have none)
        """Checks the files that `external_tokens` names."""


def check_splits(name: str, source: Source, first_files: Mapping[str, str]) -> None:
    """Raises if the source's keys need splits that it does not have. `first_files` names an input of each split."""
    if source.holdout and "validation" in first_files:
        raise TokenloomError(
            f'Source "{name}" has both a holdout and validation files ({first_files["validation"]}). Keep one.'
        )
    if (source.holdout or source.sample) and "train" not in first_files:
        raise TokenloomError(
            f'Source "{name}": {"holdout" if source.holdout else "sample"} takes from train, and there is no such '
            f"split (found: {', '.join(first_files)}). Remove it, or name the files under files: {{train: ...}}."
        )
