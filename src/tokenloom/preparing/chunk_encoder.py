"""Filters and encodes the records of one parsed chunk, on any thread or process."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokenloom import read
from tokenloom.arrays import Ints
from tokenloom.errors import BadFile, BadRecord, TokenloomError
from tokenloom.kinds.encoder import Encoder, tokenizer_of
from tokenloom.preparing.kept_fields import KeptFields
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


@dataclass(frozen=True)
class ChunkEncoder:
    """A source's `where`, its encoder and its split field. It is pickled for worker processes."""

    encoder: Encoder
    definition: Definition
    where: dict[str, object] | None
    split_field: SplitField
    kept: KeptFields

    @property
    def wanted(self) -> frozenset[str] | None:
        """The fields that have to be read, or None for all."""
        if self.encoder.wanted is None:
            return None
        return self.encoder.wanted | read.Where(self.where or {}).roots | self.split_field.roots | self.kept.roots

    @property
    def engine(self) -> str:
        tokenizer = tokenizer_of(self.definition)
        return tokenizer.engine if tokenizer else "none"

    def __call__(self, parsed: read.Records, take: int | None, opening: bool) -> EncodedChunk:
        """`take` ends the chunk after this many records. `opening` says that the chunk starts its file."""
        parsed = parsed if take is None else parsed.first(take)
        values = parsed.values
        lines = np.asarray(parsed.lines, np.int64)
        problems = list(parsed.problems)
        records = len(values) + len(problems)
        mended = set(parsed.mended)
        # 1. Filter.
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
        filtered = records - len(values) - len(problems)
        # 2. Leave a very long text to the writer, which encodes it as it reads it.
        if len(values) == 1 and isinstance(values[0], dict) and isinstance(values[0].get("text"), read.LongText):
            return EncodedChunk(records, filtered, len(mended), lines, problems, [], "", values)
        # 3. Encode. A lone bad record may be a wrapper around the real ones, which makes a better message.
        try:
            unused = self.encoder.review(values, opening)
            documents = self._encode(values, parsed.untyped)
        except BadFile as error:
            return EncodedChunk(records, filtered, 0, lines, [], [], "", refusal=(int(lines[error.record]), str(error)))
        if records == len(values) == 1 and any(part.problems for part in documents) and (cause := wrapping(values[0])):
            documents = [replace(part, problems=[(0, cause)]) if part.problems else part for part in documents]
        marks = self.split_field.marks(values)
        return EncodedChunk(
            records, filtered, len(mended), lines, problems, documents, self.engine, marks=marks, unused=unused
        )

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
