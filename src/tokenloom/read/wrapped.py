"""Reads a data set that was saved as one JSON object with a list of records inside, or says why it cannot."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tokenloom.errors import TokenloomError, nearest, printable
from tokenloom.read.chunk import Chunk
from tokenloom.read.cutting import TextChunk
from tokenloom.read.inputs import ReadOptions
from tokenloom.read.json_array import JsonSpans
from tokenloom.read.messages import is_conversation
from tokenloom.read.newlines import count_newlines
from tokenloom.splits import SPLIT_WORDS, words_of
from tokenloom.storage.input_file import InputFile

_USUAL_NAMES = ("data", "records", "rows", "items", "examples", "instances", "results", "documents", "texts", "train")
_METADATA_NAME = re.compile(
    "name|title|description|about|note|comment|canary|licen[cs]e|citation|author|contributor|source|url|version|date|"
    "created|keyword|categor|domain|tag|metric|info|meta",
    re.IGNORECASE,
)
"""The members that only describe a data set."""
_LIST = re.compile(rb'\[\s*([\[{"])')
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def unwrapped(chunks: Iterator[Chunk], file: InputFile, options: ReadOptions, size: int) -> Iterator[Chunk]:
    """The chunks of a JSON file as they are, or else those of the records inside its one object."""
    if (first := next(chunks, None)) is None:
        return
    assert isinstance(first, TextChunk)
    lists = _lists_of_records(first, options)
    held: list[Chunk] = [first]
    while lists and (chunk := next(chunks, None)) is not None:
        held.append(chunk)
        if isinstance(chunk, TextChunk) and chunk.data.strip():  # one record of several
            lists = {}
    if not lists:
        del first  # it may be huge
        while held:
            yield held.pop(0)
        yield from chunks
        return
    key = options.records_key or next(iter(lists))
    if key not in lists:
        raise TokenloomError(
            f'{file.name}: records_key: it has no list of records named "{key}". {nearest(key, lists)}'
        )
    if options.records_key is None and len(lists) > 1:
        choices = " or ".join(f"records_key: {json.dumps(name)}" for name in list(lists)[:8])
        raise TokenloomError(f"{file.name}: is one object with several lists of records. Set {printable(choices)}.")
    yield from _cut(first, lists[key], sum(chunk.progress for chunk in held), size)


def _lists_of_records(chunk: TextChunk, options: ReadOptions) -> dict[str, msgspec.Raw]:
    """The members that hold records, by name. Empty unless the chunk is one object that is no record itself."""
    try:
        members = _members(chunk.data)
    except (ValueError, RecursionError):
        return {}
    if options.records_key is None and any(map(options.knows, members)):
        return {}
    lists = {}
    for name, raw in members.items():
        if not (found := _LIST.match(memoryview(raw))):
            continue
        if name == options.records_key:
            lists[name] = raw
        elif found[1] == b"{":
            first = json.loads(bytes(_items(raw)[0]))
            if not is_conversation([first]) and not _METADATA_NAME.fullmatch(name.removesuffix("s")):
                lists[name] = raw
        elif name.lower() in _USUAL_NAMES and len(members) == 1:
            lists[name] = raw
    others = (pair for pair in members.items() if pair[0] not in lists)
    return {} if lists and options.records_key is None and any(_may_matter(*pair) for pair in others) else lists


def _may_matter(name: str, raw: msgspec.Raw) -> bool:
    """Whether a member beside the records is an instruction for all of them, or holds them all out."""
    value = json.loads(bytes(raw))
    texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
    if name.lower() == "split":
        return any(SPLIT_WORDS.get(word, "train") != "train" for text in texts for word in words_of(text))
    return not _METADATA_NAME.search(name) and any(len(text.split()) > 2 for text in texts)


def _cut(whole: TextChunk, records: msgspec.Raw, progress: int, size: int) -> Iterator[Chunk]:
    """Chunks of about `size` bytes. The last one stands for all of the file's bytes on disk."""
    # Each Raw is a view into the chunk, so its address says where it lies.
    base = np.frombuffer(whole.data, np.uint8).ctypes.data
    views = (np.frombuffer(memoryview(item), np.uint8) for item in _items(records))
    starts, lengths = np.array([(view.ctypes.data - base, len(view)) for view in views], np.int64).T
    stops = starts + lengths
    line = whole.first_line
    first = 0
    begin = 0
    while first < len(starts):
        end = max(first + 1, int(np.searchsorted(stops, begin + size)))
        data = whole.data[begin : stops[end - 1]]
        spans = JsonSpans(starts[first:end] - begin, stops[first:end] - begin)
        lines = count_newlines(data)
        last = end == len(starts)
        yield replace(
            whole,
            size=len(data),
            progress=progress if last else 0,
            first_line=line,
            lines=lines + last,
            data=data,
            parser=spans,
        )
        line += lines
        first = end
        begin = int(stops[end - 1])


def wrapping(record: Any) -> str | None:
    """The cause and the remedy, if a file's only record looks like many."""
    if not isinstance(record, dict) or not record:
        return None
    for name, value in record.items():
        if isinstance(value, list) and value and not is_conversation(value) and str(name).lower() in _USUAL_NAMES:
            others = printable(", ".join(str(other) for other in record if other != name)[:200])
            return (
                f'this is one object with its records inside "{name}". To read those and leave out the rest '
                f"({others or 'nothing'}), set records_key: {name}."
            )
    columns = list(record.values())
    are_numbers = all(isinstance(column, list) and column and isinstance(column[0], int | float) for column in columns)
    if not are_numbers and all(map(_is_column, columns)) and len(set(map(len, columns))) == 1:
        return (
            "this is one object with a column in each field. Save the records as JSONL, or as one array: "
            'in pandas, to_json(orient="records").'
        )
    return None


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):  # by row number
        return bool(value) and all(str(key).isdecimal() for key in value)
    return isinstance(value, list) and len(value) > 1 and not any(isinstance(item, dict) for item in value)
