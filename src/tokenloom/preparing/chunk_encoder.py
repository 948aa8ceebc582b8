"""Filters and encodes the records of one parsed chunk, on any thread or process."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from tokenloom import read
from tokenloom.arrays import Ints
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.kinds.encoder import Encoder, TakesColumns, tokenizer_of
from tokenloom.kinds.field_names import RECORD_WEIGHT
from tokenloom.kinds.map_advice import Advises, Misshapen, Reshape
from tokenloom.preparing.kept_fields import KeptFields
from tokenloom.preparing.record_map import RecordMap, Sample
from tokenloom.read.names import squashed
from tokenloom.read.split_field import SplitField
from tokenloom.read.wrapped import wrapping
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer import Definition


@dataclass(frozen=True)
class EncodedChunk:
    """The documents of one chunk, and what became of its other records."""

    records: int
    filtered: int
    """How many of them `where` left out."""
    mended: int
    """How many of the others had invalid Unicode replaced."""
    lines: Ints
    """The line of each record that was given to the encoder."""
    problems: list[tuple[int, str]]
    """(line, cause and remedy) of those that did not get that far."""
    documents: list[Encoded]
    engine: str
    streamed: list[object] | None = None
    """Records too long to encode ahead. Whoever writes the shard encodes them as it goes."""
    marks: Ints | None = None
    """For the records of `lines`, the split that each names."""
    unused: list[str] = field(default_factory=list)
    refusal: tuple[int, str] | None = None
    """(line, cause and remedy) where the file would be misread."""
    dropped: list[tuple[int, str]] = field(default_factory=list)
    """(line, reason) of the records that `map` dropped."""
    added: int = 0
    """How many more records `map` made of the others."""
    samples: list[Sample] = field(default_factory=list)
    """Some records with what `map` made of them, to be checked in another process."""
    advice: dict[tuple[int, str], str] = field(default_factory=dict)
    """For the first bad record's (line, cause and remedy), a map that would read it."""

    @property
    def is_complete(self) -> bool:
        """Whether each record has become a document, with nothing to report about it."""
        notes = (part.problems or part.dropped or part.changed for part in self.documents)
        return not (self.problems or self.refusal or self.dropped or any(notes))


@dataclass(frozen=True)
class ChunkEncoder:
    """A source's `where`, its `map`, its encoder and its split field. It is pickled for worker processes."""

    encoder: Encoder
    definition: Definition
    where: dict[str, object] | None
    split_field: SplitField
    kept: KeptFields
    map: RecordMap | None = None

    @property
    def wanted(self) -> frozenset[str] | None:
        """The fields that have to be read, or None for all."""
        if self.encoder.wanted is None or self.map:
            return None
        return self.encoder.wanted | read.Where(self.where or {}).roots | self.split_field.roots | self.kept.roots

    @property
    def engine(self) -> str:
        tokenizer = tokenizer_of(self.definition)
        return tokenizer.engine if tokenizer else "none"

    @functools.cached_property
    def takes_columns(self) -> bool:
        """Whether nothing but the encoder looks at each record, and it can do without a dict for each."""
        return not (self.where or self.map or self.kept.roots) and isinstance(self.encoder, TakesColumns)

    def __call__(self, parsed: read.Records, take: int | None, opening: bool) -> EncodedChunk:
        """`take` ends the chunk after this many records. `opening` says that the chunk starts its file."""
        values, result = self.select(parsed, take)
        return result if result.refusal else self.encode(values, result, parsed.untyped, opening)

    def select(self, parsed: read.Records, take: int | None) -> tuple[list[Any], EncodedChunk]:
        """The records that `where` and `map` leave, and the chunk's result as yet without documents."""
        parsed = parsed if take is None else parsed.first(take)
        values = cast(list[Any], parsed.values) if self.takes_columns else list(parsed.values)
        lines = np.asarray(parsed.lines, np.int64)
        problems = list(parsed.problems)
        records = len(values) + len(problems)
        mended = set(parsed.mended)
        if self.where:
            where = read.Where(self.where)
            kept = []
            for number, value in enumerate(values):
                try:
                    if where.keeps(value):
                        kept.append(number)
                except BadRecord as error:
                    problems.append((int(lines[number]), str(error)))
            values = [values[number] for number in kept]
            lines = lines[kept]
            mended.intersection_update(kept)
        result = EncodedChunk(records, records - len(values) - len(problems), len(mended), lines, problems, [], "")
        if self.map is None:
            return values, result
        marks = self.split_field.marks(values)  # now, since the map may change its records
        try:
            mapped = self.map(values, lines.tolist(), parsed.borrowed)
        except BadFile as error:
            return [], replace(result, refusal=(int(lines[error.record]), str(error)))
        return mapped.values, replace(
            result,
            lines=np.array(mapped.lines, np.int64),
            marks=None if marks is None else marks[np.array(mapped.numbers, np.int64)],
            problems=problems + mapped.problems,
            dropped=mapped.dropped,
            added=mapped.added,
            samples=mapped.samples,
        )

    def encode(self, values: list[Any], result: EncodedChunk, untyped: bool, opening: bool) -> EncodedChunk:
        """Adds the documents of the records that `select` gave."""
        # 1. Leave a very long text to the writer, which encodes it as it reads it.
        if len(values) == 1 and isinstance(values[0], dict) and isinstance(values[0].get("text"), read.LongText):
            return replace(result, streamed=values)
        # 2. Encode.
        try:
            unused = self.encoder.review(values, opening)
            documents = self._encode(values, untyped)
        except BadFile as error:
            advice = self._advice(error.reshape, values[error.record]) if isinstance(error, Misshapen) else ""
            return replace(result, refusal=(int(result.lines[error.record]), f"{error}{advice}"))
        marks = self.split_field.marks(values, result.marks)
        result = replace(result, engine=self.engine, marks=marks, unused=unused)
        # 3. Improve the message about the first bad record. A lone one may be a wrapper around the real ones.
        for number, why in sorted(problem for part in documents for problem in part.problems)[:1]:
            if result.records == len(values) == 1 and (cause := wrapping(values[0])):
                documents = [replace(part, problems=[(0, cause)]) if part.problems else part for part in documents]
            elif isinstance(self.encoder, Advises):
                advice = self._advice(self.encoder.reshape(values[number]), values[number])
                result = replace(result, advice={(int(result.lines[number]), why): advice})
        return replace(result, documents=documents)

    def _advice(self, reshape: Reshape | None, record: dict[str, Any]) -> str:
        """The map keeps the fields that other keys read."""
        if reshape is None:
            return ""
        needed = set(map(squashed, self.kept.roots | self.split_field.named_roots | set(RECORD_WEIGHT)))
        return reshape.advice([str(name) for name in record if squashed(name) in needed], self.map is not None)

    def _encode(self, records: list[Any], untyped: bool) -> list[Encoded]:
        """Whether a kept value fits is known only from the tokens, so a chunk with a bad one is encoded again."""
        attached = [self.kept.attach(part, records, untyped) for part in self.encoder.encode(records)]
        problems = dict(problem for _, problems in attached for problem in problems)
        if not problems:
            return [part for part, _ in attached]
        others = np.array([number for number in range(len(records)) if number not in problems], np.int64)
        parts = [part.of_records(others) for part in self._encode([records[at] for at in others], untyped)]
        empty = attached[0][0].without_documents()
        return [*parts, replace(empty, problems=list(problems.items()))]

    def documents(self, result: EncodedChunk) -> Iterator[Encoded]:
        """The chunk's documents. Those of `streamed` records are encoded as they are asked for."""
        if result.streamed is None:
            yield from result.documents
            return
        for part in self.encoder.encode(result.streamed):
            part, problems = self.kept.attach(part, result.streamed, untyped=False)
            for _, why in problems:  # its first tokens are written already, so it cannot be skipped
                raise TokenloomError(f"A text file has only the field text, and {why}")
            yield part
