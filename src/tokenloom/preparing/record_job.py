"""A source of records, in files or in memory, that are to be tokenized."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo, hub_memory
from tokenloom.errors import BadFile, BadRecord, TokenloomError, TokenloomWarning, printable
from tokenloom.hashing import digest
from tokenloom.kinds.detect import make_encoder, settings
from tokenloom.kinds.encoder import id_type
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS
from tokenloom.preparing.chunk_encoder import ChunkEncoder
from tokenloom.preparing.inputs import Reader, identify, list_inputs
from tokenloom.preparing.job import Job, TokenFacts, check_splits
from tokenloom.preparing.kept_fields import KeptFields, keep_settings
from tokenloom.read import Where
from tokenloom.read.split_field import SplitField
from tokenloom.recipe import Recipe
from tokenloom.select.stored import selection_settings
from tokenloom.store.checksummed_json import FORMAT
from tokenloom.store.shard import MOST_UNUSED, Shard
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
    def of(cls, name: str, recipe: Recipe, definition: Definition, cache: Cache, building: bool) -> "RecordJob":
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
        if building and size >= _WORTH_WARMING_EARLY and not cache.tokenizer(definition.fingerprint).is_published():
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

        tokenizer = load(self.definition)
        chunk_encoder = self._detected.chunk_encoder
        info = keep_tokenizer(self.definition, self.cache)
        engine = ", ".join(sorted(engines)) or tokenizer.engine
        notes = [*chunk_encoder.encoder.notes, *filter(None, [tokenizer.engine_note])]
        names = dict.fromkeys([*self._detected.unused, *(name for _, shard in shards for name in shard.info.unused)])
        if unused := [name[:60] for name in names if not chunk_encoder.split_field.reads(name)]:
            notes.append(printable(f"These fields are not used: {', '.join(unused[:MOST_UNUSED])}."))
        return TokenFacts(
            dtype=id_type(tokenizer.vocab_size).name,
            masked=chunk_encoder.encoder.masked,
            bos_id=chunk_encoder.encoder.bos_id,
            tokenizer=info,
            engine=engine,
            notes=notes,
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
        first = self._first_records()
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

    def _first_records(self) -> list[Any]:
        """A few records from the start of the source: those that pass `where`, if any do."""
        where = Where(self.source.where) if self.source.where else None
        reader = Reader(self.reader.options, _SAMPLE_BYTES)
        for item in self.all_inputs:
            for chunk in reader.chunks(item):
                if records := chunk.parse().values[:_SAMPLE_RECORDS]:
                    try:
                        kept = [record for record in records if where is None or where.keeps(record)]
                    except BadRecord:
                        kept = []
                    return (kept or records)[: self.source.limit]
        return []


def _ordered_json(condition: Any) -> Any:
    """JSON for a `where`, which may hold dates and sets. Its order decides whether a record is filtered or bad."""
    if isinstance(condition, Mapping):
        return [[str(name), _ordered_json(value)] for name, value in condition.items()]
    if isinstance(condition, list | tuple | set | frozenset):
        return sorted(map(_ordered_json, condition), key=repr)
    return condition if isinstance(condition, str | int | float | None) else {"value": repr(condition)}
