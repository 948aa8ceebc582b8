"""The units in which every format is read, and the limits on one record."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenloom.arrays import Array

CHUNK_BYTES = 1 << 20
MOST_FOR_ARRAYS = 4 * CHUNK_BYTES
"""Parsing with arrays takes several times a chunk's size in memory, so a chunk with a huge record goes without."""
MAX_RECORD_BYTES = 512 << 20
MAX_DEPTH = 128


@dataclass(frozen=True)
class Portion:
    """A range of a file's bytes on disk that can be read without the rest."""

    start: int
    stop: int


@dataclass(frozen=True)
class Records:
    """The result of parsing a chunk: its records, and the line on which each starts.

    `problems` has (line, message) for each record that could not be parsed. Lines count from 1 at the start of the
    portion.
    """

    values: Sequence[Any] = field(default_factory=list)
    """A list, or `Columns`."""
    lines: list[int] | Array = field(default_factory=list)
    problems: list[tuple[int, str]] = field(default_factory=list)
    mended: list[int] = field(default_factory=list)
    """Which of the values had half of a surrogate pair, and now have U+FFFD in its place."""
    ahead: list[int] | None = None
    """For each problem, how many values come before it. Given by the formats whose records may share a line."""
    untyped: bool = False
    """Whether every value is text, as in CSV, whatever it stands for."""
    borrowed: bool = False
    """Whether the values are the user's own objects, which must not be changed."""

    def first(self, count: int) -> "Records":
        """The first `count` values, at least one, and the problems that come before the last of them."""
        if self.ahead is None:
            problems = [problem for problem in self.problems if problem[0] < self.lines[count - 1]]
        else:
            problems = [problem for problem, ahead in zip(self.problems, self.ahead, strict=True) if ahead < count]
        mended = [number for number in self.mended if number < count]
        return Records(
            self.values[:count], self.lines[:count], problems, mended, untyped=self.untyped, borrowed=self.borrowed
        )


@dataclass(frozen=True, kw_only=True)
class Chunk(ABC):
    """A run of whole records that has been read but not yet parsed. It can be pickled."""

    size: int  # uncompressed bytes
    progress: int  # bytes on disk, for the progress bar
    first_line: int  # counted from 1 at the start of the portion
    lines: int

    @abstractmethod
    def digest(self) -> bytes:
        """16 bytes that stand for the content and for whatever else, such as a header, decides how it is parsed."""

    @abstractmethod
    def parse(self) -> Records:
        """The chunk's records. A bad one is listed as a problem and does not affect the others."""
