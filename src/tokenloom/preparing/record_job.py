"""A source of records, in files or in memory, that are to be tokenized."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo, hub_memory
from tokenloom.errors import BadFile, BadRecord, TokenloomError, TokenloomWarning, printable
from tokenloom.hashing import digest
from tokenloom.kinds.detect import lacks_tokenizer, make_encoder, settings
from tokenloom.kinds.encoder import LARGEST_IDS, frame_id, stored_type, tokenizer_of
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS
from tokenloom.preparing.chunk_encoder import ChunkEncoder
from tokenloom.preparing.inputs import Input, Reader, identify, list_inputs
from tokenloom.preparing.job import Job, TokenFacts, check_splits
from tokenloom.preparing.kept_fields import KeptFields, keep_settings
from tokenloom.read import Where
from tokenloom.read.split_field import SplitField
from tokenloom.recipe import Recipe, Source
from tokenloom.select.stored import selection_settings
from tokenloom.store.checksummed_json import FORMAT
from tokenloom.store.manifest import TokenizerInfo
from tokenloom.store.shard import MOST_UNUSED, Shard
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import Definition, load

if TYPE_CHECKING:  # what only a miss needs is imported where it is used
    from tokenloom.preparing.pipeline import BuildContext, Pipeline
    from tokenloom.preparing.tasks import Task

# Hashing this many bytes takes long enough to build the tokenizer's engine meanwhile.
_WORTH_WARMING_EARLY = 16 << 20
_SAMPLE_BYTES = 1 << 16
_SAMPLE_RECORDS = 100


@dataclass(frozen=True)
class Detected:
    """What a source's first records decide."""

    chunk_encoder: ChunkEncoder
    unused: list[str]
    """Their fields that no document uses. Later chunks of a table have only the fields in use."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordJob(Job):
    """A job that tokenizes. Its encoder is made from its first records, and so only on a miss."""

    sent: Detected | None = None
    """Set in a copy for a cluster, which has no inputs to detect it from."""

    @classmethod
    def of(cls, name: str, recipe: Recipe, definition: Definition | None, cache: Cache, building: bool) -> "RecordJob":
        """Finds and identifies the source's inputs. `building` says that a miss will be built by this process."""
        source = recipe.sources[name]
        try:
            reader = Reader.of(source, recipe.shard_bytes)
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None
        notes: list[str] = []
        with hub_memory(cache).in_use():
            found = list_inputs(source, recipe.base, reader, notes)
        size = sum(item.file.size for items in found.values() for item in items if item.file)
        # A cache that has never seen the tokenizer is sure to miss, so the engine can build while files are hashed.
        if definition is None:
            definition = NO_TOKENIZER
            everything = [item for items in found.values() for item in items]
            _require_tokens(name, source, _first_records(source, reader, everything))
        elif building and size >= _WORTH_WARMING_EARLY and not cache.tokenizer(definition.fingerprint).is_published():
            load(definition).warm_up()
        inputs = identify(found, source, reader, FileMemo(cache))
        check_splits(name, source, {split: items[0].name for split, items in inputs.items()})
        encoding = settings(source, definition, recipe.base) | {"shard_bytes": recipe.shard_bytes, "store": FORMAT}
        encoding |= keep_settings(source)
        if source.where:
            encoding["where"] = _ordered_json(source.where)
        return cls(
            name=name,
            recipe=recipe,
            cache=cache,
            definition=definition,
            reader=reader,
            inputs=inputs,
            encoding=encoding,
            selection=selection_settings(source, recipe),
            notes=notes,
        )

    @property
    def kind(self) -> Kind:
        return KINDS[self._detected.chunk_encoder.encoder.kind]

    def plan_tasks(self) -> list["Task"]:
        from tokenloom.preparing.tasks import divide

        encoder = self._detected.chunk_encoder.encoder
        # A task that was interrupted goes on after a number of chunks, so their size is part of its name.
        encoding = digest(self.encoding, self.reader.chunk_bytes, encoder.kind, encoder.detected)
        return divide(self.inputs, self.reader, self.recipe.shard_bytes, encoding)

    def pipeline(self, tasks: list["Task"], context: "BuildContext") -> "Pipeline[Any]":
        from tokenloom.preparing.record_pipeline import RecordPipeline

        return RecordPipeline(self, self._detected.chunk_encoder, len(tasks), context)

    def token_facts(self, shards: list[tuple["Task", Shard]], engines: set[str]) -> TokenFacts:
        from tokenloom.preparing.keep_tokenizer import keep_tokenizer

        tokenizer = tokenizer_of(self.definition)
        chunk_encoder = self._detected.chunk_encoder
        info = keep_tokenizer(self.definition, self.cache) if tokenizer else self._vocabulary_in_use(shards)
        engine = ", ".join(sorted(engines)) or chunk_encoder.engine
        notes = list(chunk_encoder.encoder.notes)
        if tokenizer and tokenizer.engine_note:
            notes.append(tokenizer.engine_note)
        names = dict.fromkeys([*self._detected.unused, *(name for _, shard in shards for name in shard.info.unused)])
        if unused := [name[:60] for name in names if not chunk_encoder.split_field.reads(name)]:
            notes.append(printable(f"These fields are not used: {', '.join(unused[:MOST_UNUSED])}."))
        return TokenFacts(
            dtype=stored_type(self.definition).name,
            masked=chunk_encoder.encoder.masked,
            bos_id=chunk_encoder.encoder.bos_id,
            tokenizer=info,
            engine=engine,
            notes=notes,
        )

    def _vocabulary_in_use(self, shards: list[tuple["Task", Shard]]) -> TokenizerInfo:
        """Without a tokenizer, the vocabulary ends with the largest id."""
        from tokenloom.preparing.keep_tokenizer import keep_no_tokenizer

        largest = max(int(shard.checked(LARGEST_IDS).max()) for _, shard in shards if shard.rows(LARGEST_IDS))
        return msgspec.structs.replace(
            keep_no_tokenizer(self.cache),
            vocab_size=largest + 1,
            bos_id=self._detected.chunk_encoder.encoder.bos_id,
            eos_id=None if self.source.eos is None else frame_id("eos", self.source.eos, self.definition),
        )

    def for_cluster(self) -> "RecordJob | None":
        if not self._detected.chunk_encoder.encoder.portable:
            why = f'Source "{self.name}" is prepared on this machine: its state_encoder cannot be sent to Ray.'
            warnings.warn(why, TokenloomWarning, stacklevel=3)
            return None
        return replace(self, inputs={}, sent=self._detected)  # there may be millions of inputs

    @functools.cached_property
    def _detected(self) -> Detected:
        if self.sent:
            return self.sent
        source = self.source
        first = _first_records(source, self.reader, self.all_inputs)
        unused = []
        try:
            split_field = SplitField(source.fields or {}, Where(source.where or {}).specs, first)
            encoder = make_encoder(source, self.definition, self.recipe.base, first)
            with contextlib.suppress(BadFile):  # reported with its line when the chunk is encoded
                unused = encoder.review(first, opening=True)
            return Detected(
                ChunkEncoder(encoder, self.definition, source.where, split_field, KeptFields(source)), unused
            )
        except BadRecord as error:
            raise TokenloomError(f"{self.all_inputs[0].name}: {error}") from None
        except TokenloomError as error:
            raise TokenloomError(f'Source "{self.name}": {error}') from None


def _first_records(source: Source, reader: Reader, inputs: list[Input]) -> list[Any]:
    """A few records from the start of the source: those that pass `where`, if any do."""
    where = Where(source.where) if source.where else None
    reader = Reader(reader.options, _SAMPLE_BYTES)
    for item in inputs:
        for chunk in reader.chunks(item):
            if records := chunk.parse().values[:_SAMPLE_RECORDS]:
                try:
                    kept = [record for record in records if where is None or where.keeps(record)]
                except BadRecord:
                    kept = []
                return (kept or records)[: source.limit]
    return []


def _require_tokens(name: str, source: Source, first: list[Any]) -> None:
    """For a recipe without a tokenizer."""
    if remedy := lacks_tokenizer(source, first):
        raise TokenloomError(f'Source "{name}" needs a tokenizer. {remedy}')


def _ordered_json(condition: Any) -> Any:
    """JSON for a `where`, which may hold dates and sets. Its order decides whether a record is filtered or bad."""
    if isinstance(condition, Mapping):
        return [[str(name), _ordered_json(value)] for name, value in condition.items()]
    if isinstance(condition, list | tuple | set | frozenset):
        return sorted(map(_ordered_json, condition), key=repr)
    return condition if isinstance(condition, str | int | float | None) else {"value": repr(condition)}
