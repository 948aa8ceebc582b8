"""Files and objects in, records out.

    find_files ─► InputFile ─ portions ─► Portion ─ chunks ─► Chunk ─ parse ─► Records ─ Where, Field ─► values

Portions are independent of each other. `chunks` does the reading and cutting, and leaves the parsing to whoever
holds the chunk, on any thread or process.
"""

from tokenloom.read.chunk import MAX_DEPTH, MAX_RECORD_BYTES, Chunk, Portion, Records
from tokenloom.read.fields import Field
from tokenloom.read.files import find_files
from tokenloom.read.formats import chunks, lines_before, portions
from tokenloom.read.inputs import ReadOptions, format_of
from tokenloom.read.memory import count_records, memory_chunks, memory_digest
from tokenloom.read.text import LongText
from tokenloom.read.where import Where
from tokenloom.storage.input_file import InputFile

__all__ = [
    "MAX_DEPTH",
    "MAX_RECORD_BYTES",
    "Chunk",
    "Field",
    "InputFile",
    "LongText",
    "Portion",
    "ReadOptions",
    "Records",
    "Where",
    "chunks",
    "count_records",
    "find_files",
    "format_of",
    "lines_before",
    "memory_chunks",
    "memory_digest",
    "portions",
]
