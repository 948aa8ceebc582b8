"""Hands each file to the module of its format."""

from collections.abc import Iterator

from tokenloom.read import json_array, jsonl, table, text, wrapped
from tokenloom.read.chunk import CHUNK_BYTES, Chunk, Portion
from tokenloom.read.cutting import line_portions, newlines_before
from tokenloom.read.inputs import ReadOptions, format_of, named_type
from tokenloom.read.stream import open_stream
from tokenloom.storage.input_file import InputFile


def portions(file: InputFile, options: ReadOptions, size: int) -> list[Portion]:
    """Independent pieces of about `size` bytes that cover the file; one, where it cannot be entered midway."""
    name = _format(file, options)
    whole = [Portion(0, file.size)]
    if file.size <= size:
        return whole
    if not file.may_divide(named_as_archive=named_type(file.name)[1] is not None):
        return whole
    if name == "parquet":
        from tokenloom.read import parquet

        return parquet.portions(file, size)
    if name in ("csv", "tsv") or (name == "text" and options.document != "line"):
        return whole
    with open_stream(file, options) as stream:
        divisible = stream.verbatim and (name == "text" or jsonl.holds_lines(stream.head, name == "jsonl"))
    return line_portions(file, size) if divisible else whole


def chunks(
    file: InputFile,
    options: ReadOptions,
    portion: Portion,
    size: int = CHUNK_BYTES,
    wanted: frozenset[str] | None = None,
) -> Iterator[Chunk]:
    """The portion in chunks of about `size` bytes. Fields that are not `wanted` may be missing from their records."""
    name = _format(file, options)
    # A long document is read twice, so it too is worth a copy. Compressed, it may be long at any size.
    twice = name == "text" and options.document == "file" and file.size > text.LONG_TEXT_BYTES // 16
    if (copy := file.for_reading(twice)) is not file:
        file = copy
        portion = Portion(0, file.size)
    if name == "parquet":
        from tokenloom.read import parquet

        yield from parquet.chunks(file, portion, size, wanted)
        return
    with open_stream(file, options, portion) as stream:
        if name == "text":
            yield from text.chunks(stream, options, size)
        elif name in ("csv", "tsv"):
            yield from table.chunks(stream, options, "," if name == "csv" else "\t", size, wanted)
        elif not stream.whole:
            yield from jsonl.chunks(stream, size)
        else:
            by_lines = jsonl.holds_lines(stream.head, name == "jsonl")
            found = jsonl.chunks(stream, size) if by_lines else json_array.chunks(stream, options, size)
            yield from wrapped.unwrapped(found, file, options, size)


def lines_before(file: InputFile, options: ReadOptions, portion: Portion) -> int:
    """What to add to a line of this portion to get the line of the file. It reads all that comes before."""
    if portion.start and _format(file, options) == "parquet":
        from tokenloom.read import parquet

        return parquet.rows_before(file, portion)
    return newlines_before(file, portion.start)


def _format(file: InputFile, options: ReadOptions) -> str:
    return format_of(file, options).partition("+")[0]
