"""Joins small text files into one chunk, since encoding and writing have a fixed cost that exceeds such a file's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.read.chunk import CHUNK_BYTES, Chunk, Records
from tokenloom.read.columns import Column, Columns
from tokenloom.read.cutting import TextChunk
from tokenloom.read.text import WholeText, with_unix_newlines

Placed = tuple[int, bool, Chunk, int | None]
"""A chunk's input, whether it starts its file, the chunk, and after how many records `limit` ends it."""
_MOST_FILES = 1024


@dataclass(frozen=True, kw_only=True)
class Bundle(Chunk):
    """Consecutive files that are one record each. In place of its line, a record has its file's number, from 0."""

    files: list[TextChunk]

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(b"".join(file.digest() for file in self.files))

    def parse(self) -> Records:
        try:
            column = Column.checked([with_unix_newlines(file.data) for file in self.files])
        except UnicodeDecodeError:
            return Records(problems=[(0, "a file is not valid UTF-8")])  # each is then parsed alone
        return Records(Columns({"text": column}), np.arange(len(self.files)))


def bundled(chunks: Iterable[Placed], shard_bytes: int) -> Iterator[Placed]:
    """The chunks from the start of a shard on, with runs of small files as bundles.

    A bundle ends where a shard does, so the shards are those that the files would give one by one.
    """
    run: list[TextChunk] = []
    first = 0
    in_run = 0
    in_shard = 0
    for place, opening, chunk, take in chunks:
        if place != first + len(run):  # an empty file may have no chunk, and a bundle's inputs must have no gap
            yield from _joined(first, run)
            run = []
            in_run = 0
        in_shard += chunk.size
        fits = take is None and 0 < chunk.size < CHUNK_BYTES
        if fits and isinstance(chunk, TextChunk) and isinstance(chunk.parser, WholeText):
            first = place - len(run)
            run.append(chunk)
            in_run += chunk.size
            if in_shard < shard_bytes and in_run < CHUNK_BYTES and len(run) < _MOST_FILES:
                continue
            yield from _joined(first, run)
        else:
            yield from _joined(first, run)
            yield place, opening, chunk, take
        run = []
        in_run = 0
        if in_shard >= shard_bytes:
            in_shard = 0
    yield from _joined(first, run)


def _joined(first: int, run: list[TextChunk]) -> Iterator[Placed]:
    """One chunk for the run, if it has any. `first` is the input of its first file."""
    if len(run) == 1:
        yield first, True, run[0], None
    elif run:
        size = sum(file.size for file in run)
        progress = sum(file.progress for file in run)
        lines = sum(file.lines for file in run)
        yield first, True, Bundle(size=size, progress=progress, first_line=1, lines=lines, files=run), None
