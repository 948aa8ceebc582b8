"""The work on one parsed block, which runs on any thread or process: filter and encode."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tokenloom import read
from tokenloom.arrays import Ints
from tokenloom.errors import BadFile, BadRecord
from tokenloom.kinds.encoder import Encoder
from tokenloom.read.split_field import SplitField
from tokenloom.read.wrapped import wrapping
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer import Definition, load


@dataclass(frozen=True)
class Result:
    records: int
    filtered: int
    mended: int
    lines: Ints
    """Of the records that were given to the encoder."""
    problems: list[tuple[int, str]]
    """(line, cause and remedy) of those that did not get that far."""
    pieces: list[Encoded]
    engine: str
    streamed: list[object] | None = None
    """Records too long to encode ahead. Whoever writes the shard encodes them as it goes."""
    marks: Ints | None = None
    """For the records of `lines`, the split that each names."""
    unused: list[str] = field(default_factory=list)
    refusal: tuple[int, str] | None = None
    """(line, cause and remedy) where the file would be misread."""


@dataclass(frozen=True)
class Work:
    encoder: Encoder
    definition: Definition
    where: dict[str, object] | None
    split_field: SplitField

    @property
    def wanted(self) -> frozenset[str] | None:
        if self.encoder.wanted is None:
            return None
        return self.encoder.wanted | read.Where(self.where or {}).roots | self.split_field.roots

    def __call__(self, parsed: read.Records, take: int | None, opening: bool) -> Result:
        """`take` ends the block after this many records. `opening` says that the block starts its file."""
        parsed = parsed if take is None else parsed.first(take)
        values, lines, problems = parsed.values, np.asarray(parsed.lines, np.int64), list(parsed.problems)
        records, mended = len(values) + len(problems), set(parsed.mended)
        if self.where:
            where, kept = read.Where(self.where), []
            for number, value in enumerate(values):
                try:
                    if where.keeps(value):
                        kept.append(number)
                except BadRecord as error:
                    problems.append((int(lines[number]), str(error)))
            values, lines = [values[number] for number in kept], lines[kept]
            mended.intersection_update(kept)
        filtered = records - len(values) - len(problems)
        if len(values) == 1 and isinstance(values[0], dict) and isinstance(values[0].get("text"), read.LongText):
            return Result(records, filtered, len(mended), lines, problems, [], "", values)
        try:
            unused = self.encoder.review(values, opening)
            pieces = list(self.encoder.encode(values))
        except BadFile as error:
            return Result(records, filtered, 0, lines, [], [], "", refusal=(int(lines[error.record]), str(error)))
        if records == len(values) == 1 and any(piece.problems for piece in pieces) and (cause := wrapping(values[0])):
            pieces = [replace(piece, problems=[(0, cause)]) if piece.problems else piece for piece in pieces]
        engine, marks = load(self.definition).engine, self.split_field.marks(values)
        return Result(records, filtered, len(mended), lines, problems, pieces, engine, marks=marks, unused=unused)

    def pieces(self, result: Result) -> Iterator[Encoded]:
        return iter(result.pieces) if result.streamed is None else self.encoder.encode(result.streamed)
