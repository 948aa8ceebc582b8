"""The options for reading an input file, and the format that its name and those options give it."""

import codecs
import functools
import os
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.errors import TokenloomError, nearest
from tokenloom.read.names import squashed
from tokenloom.storage.input_file import InputFile

_ENDINGS = {
    "jsonl": (".jsonl", ".ndjson", ".jsonlines", ".jl"),
    "json": (".json",),
    "parquet": (".parquet", ".pq"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt", ".text", ".md", ".markdown", ".rst"),
}
_FORMATS = {ending: name for name, endings in _ENDINGS.items() for ending in endings}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
_DOCUMENTS = ("file", "paragraph", "line")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source's files, beyond what their names and content tell."""

    format: str | None = None
    document: Literal["file", "paragraph", "line"] = "file"
    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    """The names of the columns of a table that has no header."""
    records_key: str | None = None
    """In a JSON file that is one object, the key of the list of records."""
    named: frozenset[str] = field(default=frozenset(), repr=False)
    """The fields that the recipe names, squashed."""
    usual: frozenset[str] = field(default=frozenset(), repr=False)
    """The names under which records usually have their content, squashed. They tell a record from what surrounds it."""
    quiz: bool = False
    """Whether a table whose rows all end in the letter of one of their cells is question, A, B, ..., answer."""

    def knows(self, name: object) -> bool:
        """Whether a field of this name would be read."""
        return squashed(name) in self.named or squashed(name) in self.usual

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in _ENDINGS:
            raise TokenloomError(f'format: "{self.format}" is unknown. {nearest(self.format, _ENDINGS)}')
        if self.document not in _DOCUMENTS:
            raise TokenloomError(f'document: "{self.document}" is unknown. {nearest(self.document, _DOCUMENTS)}')
        if self.delimiter == "\\t":  # as a shell or unquoted YAML passes a tab
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (
            len(self.delimiter) != 1 or not self.delimiter.isascii() or self.delimiter in '"\r\n'
        ):
            raise TokenloomError(
                f"delimiter: {self.delimiter!r} cannot be used. Give one ASCII character, not a quote or line break."
            )
        if self.columns is not None and (not self.columns or len(set(self.columns)) < len(self.columns)):
            raise TokenloomError(f"columns: {list(self.columns)} cannot be used. Give each column a name of its own.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise TokenloomError(
                    f'encoding: "{self.encoding}" is unknown. Use a name such as utf-8, utf-16, cp1252 or shift_jis.'
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)


def named_type(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name gives, each None where it gives none."""
    # Only the endings matter, and many files share theirs.
    base = name.rpartition("/")[2]
    dot = base.find(".", len(base) - len(base.lstrip(".")))
    return _type_of_endings(base[dot:]) if dot > 0 else (None, None)


@functools.lru_cache(256)
def _type_of_endings(endings: str) -> tuple[str | None, str | None]:
    stem, ending = os.path.splitext(f"name{endings.lower()}")
    compression = _COMPRESSIONS.get(ending)
    return _FORMATS.get(os.path.splitext(stem)[1] if compression else ending), compression


def format_of(file: InputFile, options: ReadOptions) -> str:
    """Format and compression, such as "jsonl" or "csv+gzip", from the name and the options alone."""
    named, compression = named_type(file.name)
    chosen = options.format or named
    if chosen is None:
        raise TokenloomError(
            f"{file.name}: unknown type of file: its name does not tell the format. "
            f"Set format to one of {', '.join(_ENDINGS)}, or convert the file to one of them."
        )
    return f"{chosen}+{compression}" if compression else chosen
