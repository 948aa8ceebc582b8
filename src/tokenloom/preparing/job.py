"""One source to prepare: its inputs, its settings, and the key that they give its store."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.encode.base import Encoder
from tokenloom.encode.kinds import SELECTION_KEYS, make_encoder, settings
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.hashing import digest
from tokenloom.preparing.inputs import Input, Reader, identify, list_inputs
from tokenloom.preparing.memo import Memo
from tokenloom.read import Where
from tokenloom.recipe import Recipe, Source
from tokenloom.store.cache import Cache
from tokenloom.store.publish import published
from tokenloom.store.remote import Place
from tokenloom.store.sealed import FORMAT
from tokenloom.tokenizer import Definition, load

_MUCH = 16 << 20


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    source: Source
    recipe: Recipe
    cache: Cache
    definition: Definition
    reader: Reader
    inputs: dict[str, list[Input]]
    encoding: dict[str, Any]
    """What decides the shards, besides the inputs."""
    selection: dict[str, Any]
    """What decides which of their documents go to which split."""

    @classmethod
    def of(cls, name: str, recipe: Recipe, definition: Definition, cache: Cache, building: bool) -> "Job":
        """`building` says that a miss will be built by this process."""
        source = recipe.sources[name]
        try:
            reader = Reader.of(source, recipe.shard_bytes)
            Where(source.where or {})
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None
        found = list_inputs(source, recipe._base, reader)
        size = sum(item.file.size for items in found.values() for item in items if item.file)
        # A cache that has never seen the tokenizer is sure to miss, so the engine can build while files are hashed.
        if building and size >= _MUCH and not published(cache.shared / "tokenizers" / definition.fingerprint):
            load(definition).warm_up()
        inputs = identify(found, source, reader, Memo(cache))
        check_splits(name, source, inputs)
        encoding = settings(source, definition, recipe._base) | {"shard_bytes": recipe.shard_bytes, "store": FORMAT}
        if source.where:
            encoding["where"] = _ordered_json(source.where)
        selection = {key: value for key, value in source.given().items() if key in SELECTION_KEYS}
        if source.sample:
            selection["seed"] = recipe.seed
        return cls(name, source, recipe, cache, definition, reader, inputs, encoding, selection)

    @functools.cached_property
    def key(self) -> str:
        contents = {split: [item.content for item in items] for split, items in self.inputs.items()}
        try:
            return digest(self.encoding, self.selection, contents)
        except TypeError as error:
            raise TokenloomError(f'Source "{self.name}": {error}. Use text, numbers and lists in its keys.') from None

    @property
    def path(self) -> Place:
        return self.cache.store(self.key)

    @property
    def all_inputs(self) -> list[Input]:
        return list(itertools.chain.from_iterable(self.inputs.values()))

    @functools.cached_property
    def encoder(self) -> Encoder:
        first = self._first_records()
        try:
            return make_encoder(self.source, self.definition, self.recipe._base, first)
        except BadRecord as error:
            raise TokenloomError(f"{self.all_inputs[0].name}: {error}") from None
        except TokenloomError as error:
            raise TokenloomError(f'Source "{self.name}": {error}') from None

    def _first_records(self) -> list[Any]:
        where = Where(self.source.where) if self.source.where else None
        small = Reader(self.reader.options, 1 << 16)
        for item in self.all_inputs:
            for block in small.blocks(item):
                if records := block.parse().values[:100]:
                    try:
                        kept = [record for record in records if where is None or where.keeps(record)]
                    except BadRecord:
                        kept = []
                    return (kept or records)[: self.source.limit]
        return []


def check_splits(name: str, source: Source, inputs: dict[str, list[Input]]) -> None:
    if source.holdout and "validation" in inputs:
        raise TokenloomError(
            f'Source "{name}" has both a holdout and validation files ({inputs["validation"][0].name}). Keep one.'
        )
    if (source.holdout or source.sample) and "train" not in inputs:
        raise TokenloomError(
            f'Source "{name}": {"holdout" if source.holdout else "sample"} takes from train, and there is no such '
            f"split (found: {', '.join(inputs)}). Remove it, or name the files under files: {{train: ...}}."
        )
    if source.max_validation and not (source.holdout or "validation" in inputs):
        raise TokenloomError(
            f'Source "{name}": max_validation caps validation, and there is no such split. Set holdout, or remove it.'
        )


def _ordered_json(condition: Any) -> Any:
    """JSON for a `where`, which may hold dates and sets. Its order decides whether a record is filtered or bad."""
    if isinstance(condition, Mapping):
        return [[str(name), _ordered_json(value)] for name, value in condition.items()]
    if isinstance(condition, list | tuple | set | frozenset):
        return sorted(map(_ordered_json, condition), key=repr)
    return condition if isinstance(condition, str | int | float | None) else {"value": repr(condition)}
