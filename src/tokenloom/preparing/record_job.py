"""A source of records, in files or in memory, that are to be tokenized."""

import contextlib
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo, hub_memory
from tokenloom.errors import BadFile, BadRecord, TokenloomError, TokenloomWarning, printable
from tokenloom.hashing import digest
from tokenloom.kinds.detect import lacks_tokenizer, make_encoder, settings
from tokenloom.kinds.encoder import LARGEST_IDS, Encoder, frame_id, stored_type, tokenizer_of
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS
from tokenloom.preparing.chunk_encoder import ChunkEncoder
from tokenloom.preparing.first_records import first_records, first_results
from tokenloom.preparing.inputs import Reader, identify, list_inputs
from tokenloom.preparing.job import Job, TokenFacts, check_splits
from tokenloom.preparing.kept_fields import KeptFields, keep_settings
from tokenloom.preparing.record_map import RecordMap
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

# From this many bytes on, the tokenizer's engine is sure to be needed, unless `limit` leaves few of them.
_WORTH_WARMING_EARLY = 1 << 20
_WORTH_WARMING_WITH_LIMIT = 16 << 20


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
    def of(cls, name: str, recipe: Recipe, definition: Definition | None, cache: Cache, building: bool) -> Self:
        """Finds and identifies the source's inputs. `building` says that a miss will be built by this process."""
        source = recipe.sources[name]
        try:
            reader = Reader.of(source, recipe.shard_bytes)
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None
        notes: list[str] = []
        with hub_memory(cache).in_use():
            found = list_inputs(source, recipe.folder_of("files", name), reader, notes)
        size = sum(item.file.size for items in found.values() for item in items if item.file)
        is_large = size >= (_WORTH_WARMING_EARLY if source.limit is None else _WORTH_WARMING_WITH_LIMIT)
        # A cache that has never seen the tokenizer is sure to miss, so the engine can build while files are hashed.
        if definition is None:
            definition = NO_TOKENIZER
            if source.map is None:  # which runs only on a miss
                _require_tokens(name, source, first_records(source, reader, found))
        elif building and is_large and not cache.tokenizer(definition.fingerprint).is_published():
            load(definition).warm_up()
        inputs = identify(found, source, reader, FileMemo(cache))
        check_splits(name, source, {split: items[0].name for split, items in inputs.items()})
        encoding = settings(source, definition, recipe.folder_of("template", name))
        encoding |= {"shard_bytes": recipe.shard_bytes, "store": FORMAT}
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

    @property
    def _template_folder(self) -> Path:
        return self.recipe.folder_of("template", self.name)

    def plan_tasks(self) -> list["Task"]:
        from tokenloom.preparing.tasks import divide

        encoder = self._detected.chunk_encoder.encoder
        text_columns = self._detected.chunk_encoder.kept.text_columns
        # A task that was interrupted goes on after a number of chunks, so their size is part of its name.
        encoding = digest(self.encoding, self.reader.chunk_bytes, encoder.kind, encoder.detected, *text_columns)
        return divide(self.inputs, self.reader, self.recipe.shard_bytes, encoding)

    def pipeline(self, tasks: list["Task"], context: "BuildContext") -> "Pipeline[Any]":
        from tokenloom.preparing.record_pipeline import RecordPipeline

        return RecordPipeline(self, self._detected.chunk_encoder, len(tasks), context, checks_map=self.sent is None)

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
            serving=self.kind.serving(self.source, self.definition, self._template_folder) if tokenizer else None,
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
        is_portable = self._detected.chunk_encoder.encoder.portable
        if not (is_portable and self._map_can_be_sent()):
            key = "map" if is_portable else "state_encoder"
            why = f'Source "{self.name}" is prepared on this machine: its {key} cannot be sent to Ray.'
            warnings.warn(why, TokenloomWarning, stacklevel=3)
            return None
        # There may be millions of inputs, and other sources may have functions that no node can load.
        recipe = self.recipe.model_copy(update={"sources": {self.name: self.source.model_copy(update={"map": None})}})
        return replace(self, recipe=recipe, inputs={}, sent=self._detected)

    def _map_can_be_sent(self) -> bool:
        """Also checks the first records in a fresh process, since all of Ray's workers may share one hash seed."""
        from tokenloom.preparing.map_check import MapCheck

        if (record_map := self._detected.chunk_encoder.map) is None:
            return True
        with contextlib.closing(record_map), contextlib.closing(MapCheck(record_map)) as check:
            check.finish_opening()
            return check.can_be_sent

    def _encoder(self, first: list[Any]) -> Encoder:
        return make_encoder(self.source, self.definition, self._template_folder, first)

    @functools.cached_property
    def _detected(self) -> Detected:
        if self.sent:
            return self.sent
        record_map = RecordMap(self.source.map) if self.source.map else None
        try:
            return self._detect(record_map)
        except BaseException:
            if record_map:
                record_map.close()
            raise

    def _detect(self, record_map: RecordMap | None) -> Detected:
        source = self.source
        if record_map:
            first = first_results(source, self.reader, self.inputs, record_map)
        else:
            first = first_records(source, self.reader, self.inputs)
        if self.definition == NO_TOKENIZER:
            _require_tokens(self.name, source, first)
        unused = []
        try:
            split_field = SplitField(source.fields or {}, Where(source.where or {}).specs, first)
            encoder = self._encoder(first)
            kept = KeptFields(source, first)
            with contextlib.suppress(BadFile):  # reported with its line when the chunk is encoded
                unused = encoder.review(first, opening=True)
            return Detected(
                ChunkEncoder(encoder, self.definition, source.where, split_field, kept, record_map),
                unused,
            )
        except BadRecord as error:
            raise TokenloomError(f"{self.all_inputs[0].name}: {error}") from None
        except TokenloomError as error:
            raise TokenloomError(f'Source "{self.name}": {error}') from None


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
