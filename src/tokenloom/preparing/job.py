"""One source to prepare: its inputs, its settings, and the key that they give its store."""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.cache.cache import Cache
from tokenloom.cache.explain_miss import SourceHistory
from tokenloom.cache.file_hashes import FileMemo, hub_memory
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.hashing import digest
from tokenloom.kinds.detect import make_encoder, settings
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS, PLAIN
from tokenloom.preparing.inputs import Input, Reader, identify, list_inputs
from tokenloom.preparing.work import Work
from tokenloom.read import Where
from tokenloom.read.split_field import SplitField
from tokenloom.recipe import Recipe, Source
from tokenloom.select.stored import selection_settings
from tokenloom.storage.location import Location
from tokenloom.store.checksummed_json import FORMAT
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
    notes: list[str] = field(default_factory=list, kw_only=True)
    """The files beside its inputs that are taken for notes, and not read."""

    @classmethod
    def of(cls, name: str, recipe: Recipe, definition: Definition, cache: Cache, building: bool) -> "Job":
        """`building` says that a miss will be built by this process."""
        source = recipe.sources[name]
        try:
            reader = Reader.of(source, recipe.shard_bytes)
            Where(source.where or {})
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None
        notes: list[str] = []
        with hub_memory(cache).in_use():
            found = list_inputs(source, recipe.base, reader, notes)
        size = sum(item.file.size for items in found.values() for item in items if item.file)
        # A cache that has never seen the tokenizer is sure to miss, so the engine can build while files are hashed.
        if building and size >= _MUCH and not cache.tokenizer(definition.fingerprint).is_published():
            load(definition).warm_up()
        inputs = identify(found, source, reader, FileMemo(cache))
        check_splits(name, source, inputs)
        encoding = settings(source, definition, recipe.base) | {"shard_bytes": recipe.shard_bytes, "store": FORMAT}
        if source.where:
            encoding["where"] = _ordered_json(source.where)
        selection = selection_settings(source, recipe)
        return cls(name, source, recipe, cache, definition, reader, inputs, encoding, selection, notes=notes)

    @functools.cached_property
    def key(self) -> str:
        contents = {split: [item.content for item in items] for split, items in self.inputs.items()}
        try:
            return digest(self.encoding, self.selection, contents)
        except TypeError as error:
            raise TokenloomError(f'Source "{self.name}": {error}. Use text, numbers and lists in its keys.') from None

    @property
    def path(self) -> Location:
        return self.cache.store(self.key)

    @property
    def history(self) -> SourceHistory:
        """For saying why the source is a miss."""

        def files() -> dict[str, list[str]]:
            return {item.name: [split, item.content] for split, items in self.inputs.items() for item in items}

        recipe = self.recipe.file or self.recipe.base
        return SourceHistory(self.cache, recipe, self.name, self.key, self.encoding | self.selection, files)

    @property
    def all_inputs(self) -> list[Input]:
        return list(itertools.chain.from_iterable(self.inputs.values()))

    @property
    def encoder(self) -> Encoder:
        return self.work.encoder

    @property
    def kind(self) -> Kind:
        return PLAIN if self.source.tokens else KINDS[self.encoder.kind]

    @property
    def unused(self) -> list[str]:
        """The fields of its first records that no document uses. Of a table, later blocks have only those in use."""
        return self._from_first_records[1]

    @property
    def work(self) -> Work:
        return self._from_first_records[0]

    @functools.cached_property
    def _from_first_records(self) -> tuple[Work, list[str]]:
        source, first, unused = self.source, self._first_records(), []
        try:
            split_field = SplitField(source.fields or {}, Where(source.where or {}).specs, first)
            encoder = make_encoder(source, self.definition, self.recipe.base, first)
            with contextlib.suppress(BadFile):  # reported with its line when the block is encoded
                unused = encoder.review(first, opening=True)
            return Work(encoder, self.definition, source.where, split_field), unused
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


def _ordered_json(condition: Any) -> Any:
    """JSON for a `where`, which may hold dates and sets. Its order decides whether a record is filtered or bad."""
    if isinstance(condition, Mapping):
        return [[str(name), _ordered_json(value)] for name, value in condition.items()]
    if isinstance(condition, list | tuple | set | frozenset):
        return sorted(map(_ordered_json, condition), key=repr)
    return condition if isinstance(condition, str | int | float | None) else {"value": repr(condition)}
