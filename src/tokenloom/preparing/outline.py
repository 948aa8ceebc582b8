"""Reads a source's texts without a tokenizer.

Which documents are held out, copied or sampled follows from hashes of their text. So a first pass makes an *outline*:
a store with each document's hashes and columns, and one token in place of its own. A second pass reads the records
again, and gives the texts of the documents that a split of the outline takes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tokenloom.arrays import Array
from tokenloom.cache.cache import Cache
from tokenloom.cache.explain_miss import SourceHistory
from tokenloom.errors import TokenloomError
from tokenloom.kinds.encoder import Encoder
from tokenloom.preparing.record_job import RecordJob
from tokenloom.preparing.record_pipeline import chunks_of
from tokenloom.preparing.tasks import Task
from tokenloom.preparing.text_end import is_one_text
from tokenloom.recipe import Recipe, Source
from tokenloom.select.column_values import LENGTH
from tokenloom.select.stored import selection_settings
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import CONTENT, GROUP, Encoded, Shard
from tokenloom.tokenizer import byte

# Raise it when the same records would give another outline.
_VERSION = 1


@runtime_checkable
class HasTexts(Protocol):
    """An encoder of records that hold text."""

    def texts(self, record: dict[str, Any]) -> Iterator[str]:
        """Of a record that gives a document."""


def without_tokens(source: Source) -> Source:
    """The source without the keys that need its tokenizer. None of them changes a hash of its text."""
    changes: dict[str, Any] = {
        "bos": None,
        "eos": None,
        "keep": {name: kept for name, kept in (source.keep or {}).items() if kept.per == "document"} or None,
        "select": {name: test for name, test in (source.select or {}).items() if name != LENGTH} or None,
    }
    if source.given().get("template") not in (None, "none"):
        changes["template"] = "builtin"
    return source.model_copy(update=changes)


class OutlineEncoder:
    """An Encoder that keeps only the hashes of another one's documents."""

    masked = False
    bos_id: int | None = None

    def __init__(self, inner: Encoder) -> None:
        self.inner = inner
        self.kind = inner.kind
        self.wanted = inner.wanted
        self.python_bound = inner.python_bound
        self.portable = inner.portable
        self.notes = inner.notes
        self.detected = inner.detected

    def review(self, records: list[Any], opening: bool) -> list[str]:
        return self.inner.review(records, opening)

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        for part in self.inner.encode(records):
            count = len(part.records)
            yield Encoded(
                np.zeros(count, np.uint8),
                np.ones(count, np.int64),
                part.records,
                part.hashes[:, [GROUP, CONTENT, CONTENT]],
                part.sizes,
                problems=part.problems,
                dropped=part.dropped,
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class OutlineJob(RecordJob):
    """A job whose store is the outline of its source."""

    held_out_end: float = 0
    """Where the source is one text, the fraction of its bytes that is held out at its end."""
    keeps_words: bool = False
    """Whether its documents have their bytes as tokens, for selections that read words."""

    @classmethod
    def of_source(cls, name: str, recipe: Recipe, cache: Cache, keeps_words: bool = False) -> "OutlineJob":
        """The source has to be `without_tokens`."""
        job = cls.of(name, recipe, byte.DEFINITION, cache, building=False)
        if keeps_words:
            return replace(job, keeps_words=True)
        return replace(job, encoding=job.encoding | {"outline": _VERSION})

    def with_its_end_held_out(self) -> "OutlineJob":
        """Once its shards are built: itself, unless it is one text, which no outline can be cut in."""
        tasks = [task for task in self.plan_tasks() if task.split == "train"]
        if not is_one_text(self, [shard for task in tasks for shard in task.finished_shards(self.cache)]):
            return self
        whole = self.source.model_copy(update={"holdout": None, "max_validation": None})
        return replace(
            self,
            recipe=self.recipe.model_copy(update={"sources": self.recipe.sources | {self.name: whole}}),
            selection=selection_settings(whole, self.recipe),
            held_out_end=self.source.holdout_keys.fraction or 0,
        )

    @property
    def history(self) -> SourceHistory:
        """Kept apart from that of the source's own store."""
        return replace(super().history, source=f"{self.name}\0outline")

    @property
    def has_texts(self) -> bool:
        return isinstance(self._inner, HasTexts)

    @property
    def _inner(self) -> Encoder:
        encoder = self._detected.chunk_encoder.encoder
        return encoder.inner if isinstance(encoder, OutlineEncoder) else encoder

    def _encoder(self, first: list[Any]) -> Encoder:
        encoder = super()._encoder(first)
        return encoder if self.keeps_words else OutlineEncoder(encoder)

    def texts(self, files: StoreFiles, split: str) -> Iterator[str]:
        """Those of each record of which the outline's split takes a document, in the order of the files."""
        found = self._whole_texts(files, split)
        if not self.held_out_end:
            return found
        # The cut moves to the start of a line, by a number of tokens. So about twice the end's share is left.
        return _first_bytes(found, int(files.manifest.splits[split].bytes * (1 - self.held_out_end) ** 2))

    def _whole_texts(self, files: StoreFiles, split: str) -> Iterator[str]:
        taken = files.taken(split)
        numbers = range(*files.manifest.splits[split].shards)
        first = 0
        for task in self.plan_tasks():
            shards = task.finished_shards(self.cache)
            own = range(first, first + len(shards))
            first = own.stop
            if own and own[0] in numbers and any(taken(number).any() for number in own):
                parts = (_rows(shard, taken(number)) for shard, number in zip(shards, own, strict=True))
                try:
                    yield from self._texts_of_task(task, parts)
                    self.check_unchanged(task)
                finally:
                    task.release_inputs()

    def _texts_of_task(self, task: Task, parts: Iterator[Array]) -> Iterator[str]:
        """`parts` has a row for each of the task's documents, shard by shard: its content's hash, and a flag."""
        chunk_encoder = self._detected.chunk_encoder
        inner = self._inner
        assert isinstance(inner, HasTexts)
        ahead = np.zeros((0, 2), np.uint64)
        for place, opening, chunk, take in chunks_of(self, task, chunk_encoder.wanted):
            parsed = chunk.parse()
            values, result = chunk_encoder.select(parsed, take)
            if not result.refusal:
                result = chunk_encoder.encode(values, result, parsed.untyped, opening)
            name = task.inputs[place].name
            if result.refusal:
                raise TokenloomError(f"{name}: {result.refusal[1]}")
            for encoded in chunk_encoder.documents(result):
                count = len(encoded.records)
                while len(ahead) < count and (part := next(parts, None)) is not None:
                    ahead = np.concatenate([ahead, part])
                if not np.array_equal(ahead[:count, 0], encoded.hashes[:, CONTENT]):
                    raise TokenloomError(
                        f"{name}: gives other documents than when it was first read. Check that nothing writes to it, "
                        "and that any map follows from the record alone."
                    )
                for number in np.unique(encoded.records[ahead[:count, 1] > 0]).tolist():
                    yield from inner.texts(values[number])
                ahead = ahead[count:]


def _first_bytes(parts: Iterator[str], size: int) -> Iterator[str]:
    for part in parts:
        data = part.encode()[:size]
        if text := data.decode(errors="ignore"):
            yield text
        if not (size := size - len(data)):
            return


def _rows(shard: Shard, taken: Array) -> Array:
    return np.column_stack([shard.checked("hashes")[:, CONTENT], taken.astype(np.uint64)])
