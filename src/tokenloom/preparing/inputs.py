"""Finds a source's inputs and names each by its content. With `limit`, only the part that is used gets read."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tokenloom import read
from tokenloom.cache.file_hashes import FileMemo
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.hashing import digest
from tokenloom.kinds.encoder import VERSION, fields_in_use
from tokenloom.kinds.field_names import CONTENT
from tokenloom.kinds.table import KINDS
from tokenloom.read.chunk import CHUNK_BYTES
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.splits import SPLIT_NAMES, train_first


class Cut(NamedTuple):
    """Where `limit` ends an input: after this many chunks, and this many records of the last one."""

    chunks: int
    records: int


@dataclass(frozen=True, eq=False)
class Input:
    """One file, or the records of one split in memory."""

    name: str
    file: read.InputFile | None = None
    records: Any = None
    content: str = ""
    """Stands for the bytes that are used, and for their format."""
    cut: Cut | None = None


@dataclass(frozen=True)
class Reader:
    """How a source's inputs are cut into chunks."""

    options: read.ReadOptions
    chunk_bytes: int

    @classmethod
    def of(cls, source: Source, shard_bytes: int) -> "Reader":
        roots = [root for role, spec in (source.fields or {}).items() if spec for root in read.Field(spec, role).roots]
        roots += [column for root in roots for column in root.split(",")]  # a role may name several columns
        options = read.ReadOptions(
            format=source.format,
            document=source.document,
            encoding=source.encoding,
            delimiter=source.delimiter,
            columns=source.columns,
            records_key=source.records_key,
            named=frozenset(map(squashed, roots)) | fields_in_use(source),
            usual=CONTENT,
            quiz=source.kind is not None and KINDS[source.kind].headerless_tables,
        )
        return cls(options, min(CHUNK_BYTES, shard_bytes // 4))

    def chunks(
        self, item: Input, portion: read.Portion | None = None, wanted: frozenset[str] | None = None
    ) -> Iterator[read.Chunk]:
        # The columns that are read decide where chunks end, and a cut counts chunks of all columns.
        wanted = None if item.cut else wanted
        if item.file is None:
            return read.memory_chunks(item.records, self.chunk_bytes, wanted)
        portion = portion or read.portions(item.file, self.options, 1 << 62)[0]
        return read.chunks(item.file, self.options, portion, self.chunk_bytes, wanted)


def list_inputs(source: Source, base: Path, reader: Reader, notes: list[str]) -> dict[str, list[Input]]:
    """The inputs of each split, as yet without their `content`. Files that are taken for notes go to `notes`."""
    if source.files is None:
        return {split: [Input(name, records=records)] for split, name, records in _record_splits(source.records)}
    return {
        split: [Input(file.name, file) for file in files]
        for split, files in read.find_files(source.files, base, reader.options, notes).items()
    }


def identify(found: dict[str, list[Input]], source: Source, reader: Reader, memo: FileMemo) -> dict[str, list[Input]]:
    """The inputs that are used, each with its `content`, and `train` first."""
    result = {}
    for split in train_first(found):
        if source.limit is not None:
            result[split] = list(_limited(found[split], source, reader, memo))
        elif len(found[split]) == 1:
            result[split] = [_identified(found[split][0], reader, memo)]
        else:
            result[split] = _identified_on_threads(found[split], reader, memo)
    memo.save()
    return result


def _identified_on_threads(items: list[Input], reader: Reader, memo: FileMemo) -> list[Input]:
    """Many files go to the threads in batches, since a future for each would cost more than a look in the memo."""
    size = 16 if len(items) > 128 else 1
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(8) as pool:
        done = pool.map(lambda batch: [_identified(item, reader, memo) for item in batch], batches)
        return [item for batch in done for item in batch]


def _record_splits(records: Any) -> list[tuple[str, str, Any]]:
    """(split, name, records) of each split of in-memory records, which may be a dict of splits."""
    if not isinstance(records, Mapping) or not records:
        return [("train", "records", records)]
    if not (set(records) <= set(SPLIT_NAMES) or all(hasattr(part, "features") for part in records.values())):
        return [("train", "records", records)]
    splits = [(SPLIT_NAMES.get(name, str(name)), f"records[{name}]", part) for name, part in records.items()]
    if len({split for split, _, _ in splits}) < len(splits):
        raise TokenloomError(f"records: more than one of {', '.join(map(str, records))} means validation. Keep one.")
    return splits


def _identified(item: Input, reader: Reader, memo: FileMemo) -> Input:
    if item.file is None:
        return replace(item, content=read.memory_digest(item.records))
    return replace(item, content=f"{read.format_of(item.file, reader.options)}:{item.file.identify(memo)}")


def _limited(items: list[Input], source: Source, reader: Reader, memo: FileMemo) -> Iterator[Input]:
    """The inputs that hold the first `limit` records. The last is identified only by the part that is used."""
    remaining = source.limit or 0
    for item in items:

        def scan(item: Input = item, most: int = remaining) -> tuple[int, int, int, str]:
            return _scan(item, source, reader, most)

        if item.file is None:
            count, chunks, records, content = scan()
        else:
            format = read.format_of(item.file, reader.options)
            question = digest(VERSION, repr(reader), repr(source.where), remaining, format)
            count, chunks, records, content = item.file.recall(memo, question, scan)
            content = f"{format}:{content}"
        remaining -= count
        if not remaining:
            yield replace(item, content=f"{content}:{chunks}:{records}", cut=Cut(chunks, records))
            return
        yield _identified(item, reader, memo)


def _scan(item: Input, source: Source, reader: Reader, most: int) -> tuple[int, int, int, str]:
    """Reads up to `most` records that pass `where`: their count, where the last one is, and a hash of what was read."""
    where = read.Where(source.where) if source.where else None
    content = xxhash.xxh3_128()
    count = 0
    for number, chunk in enumerate(reader.chunks(item), 1):
        content.update(chunk.digest())
        for taken, record in enumerate(chunk.parse().values, 1):
            with contextlib.suppress(BadRecord):  # reported when the chunk is encoded
                count += where is None or where.keeps(record)
            if count == most:
                return count, number, taken, content.hexdigest()
    return count, 0, 0, ""
