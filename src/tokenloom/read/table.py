"""Reads CSV and TSV: finds the delimiter and the header from the first rows, and cuts the file into chunks."""

import dataclasses
import itertools
import json
import re
import string
import warnings
from collections.abc import Iterator

from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.read.chunk import Chunk
from tokenloom.read.cutting import cut_chunks
from tokenloom.read.encoding import escaped_byte, not_utf8
from tokenloom.read.inputs import ReadOptions
from tokenloom.read.names import loose
from tokenloom.read.stream import HEAD_BYTES, TextStream
from tokenloom.read.table_dialect import QUOTED, Dialect, are_whole_rows, decode_leniently, filled_width

_SNIFFED_ROWS = 60
_MOST_TITLE_ROWS = 10
_NAME = re.compile(r"[\w.#:/()-]{1,40}")
_NAME_WORDS = frozenset({"text", "texts", "sentence", "sentences", "content", "review", "comment", "body", "message"})
_SENTENCE_END = re.compile(r"""\w[.!?。！？]+["')]?\Z""")

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


def chunks(
    stream: TextStream, options: ReadOptions, usual: str, size: int, wanted: frozenset[str] | None
) -> Iterator[Chunk]:
    keys = {loose(name) for name in wanted or ()}
    table = _sniff(stream, options, usual, keys or {loose(name) for name in options.named | options.usual})
    names = [name for name in table.names if wanted is None or loose(name) in keys]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise TokenloomError(f'{stream.file.name}: two columns are named "{twice}". Rename one of them.')
    return cut_chunks(stream, size, table.boundary, "Look for a quote that is never closed.")


def _sniff(stream: TextStream, options: ReadOptions, usual: str, wanted: set[str]) -> Dialect:
    """Finds the delimiter and the header. `usual` is the delimiter that the file's name suggests."""
    # 1. Parse the first rows with each possible delimiter.
    # 2. In a table without a header, take the delimiter that gives as many columns as there are names.
    # 3. Else take the delimiter under which the most rows fit a header, and leave out a title above that header.
    head = decode_leniently(stream.head)
    if len(stream.head) == HEAD_BYTES and "\n" in head:
        head = head[: head.rindex("\n") + 1]
    delimiter = options.delimiter
    first_line = 1
    if hint := re.match(r'"?sep=([\t -!#-~])"?[,;]*\r?\n', head):  # Excel's way to name the delimiter
        delimiter = delimiter or hint[1]
        first_line = 2
        head = head[hint.end() :]
    candidates = [_guess_quoting(head, each) for each in dict.fromkeys(delimiter or usual + ",;\t|")]
    samples = [(table, _first_rows(table, head, first_line)) for table in candidates]
    if options.columns:
        width = len(options.columns)
        table, _ = max(samples, key=lambda sample: _share_fitting(width, sample[1]))
        return dataclasses.replace(table, names=tuple(options.columns), data_line=first_line)
    for table, rows in samples if options.quiz else ():
        if letters := _lettered_columns(rows):
            return dataclasses.replace(table, names=("question", *letters, "answer"), data_line=first_line)
    table, rows = max(samples, key=lambda sample: _find_header(sample[1], wanted)[0])
    if not rows:
        if filled_width(re.split(r"[,;|\s]", head)) or len(stream.head) == HEAD_BYTES:
            raise TokenloomError(f"{stream.file.name}: has no header that can be read. Add one, or set columns.")
        return dataclasses.replace(table, data_line=first_line)
    index = _find_header(rows, wanted)[1]
    if _looks_like_data(rows[index][1][: filled_width(rows[index][1])], options):  # a title above a lone column
        lone = (
            at
            for at, (_, row) in enumerate(rows[: _MOST_TITLE_ROWS + 1])
            if filled_width(row) == 1 and options.knows(row[0])
        )
        index = next(lone, index)
    line, cells = rows[index]
    if (byte := escaped_byte("".join(cells))) is not None:
        raise TokenloomError(f"{stream.file.name}:{line}: {not_utf8(byte)}")
    if _looks_like_data(cells[: filled_width(cells)], options):
        raise TokenloomError(f"{stream.file.name}:{line}: {_not_a_header(cells, rows, table.delimiter)}")
    if index:
        warnings.warn(
            f"{stream.file.name}: took line {line} for the header and left out the title above it. "
            "If that is wrong, set delimiter or columns.",
            TokenloomWarning,
            stacklevel=2,
        )
    width = max(filled_width(cells), *(min(filled_width(row), len(cells)) for _, row in rows[index:]))
    return dataclasses.replace(
        table,
        names=tuple(cell.strip() or f"column {number}" for number, cell in enumerate(cells[:width], 1)),
        header=tuple(cells),
        data_line=line + 1 + "".join(cells).count("\n"),
    )


def _not_a_header(cells: list[str], rows: list[Row], delimiter: str) -> str:
    """The cause and the remedy, for a first row that looks like data."""
    if _share_fitting(filled_width(cells), rows) <= 0.5:
        return "is no header of the rows below it. Remove it, or set delimiter."
    if filled_width(cells) == 1:
        columns = "[text]"
        remedy = f"set fields: {{text: {json.dumps(cells[0].strip(), ensure_ascii=False)}}}"
    else:
        columns = "[NAME, ...] with a name for each, such as text, prompt or label"
        remedy = "name its columns under fields"
    return (
        f"{printable(delimiter.join(cells)[:80])!r} looks like data, and not like a header. "
        f"If there is no header, set columns: {columns}. If this is one, {printable(remedy[:300])}."
    )


def _looks_like_data(header: list[str], options: ReadOptions) -> bool:
    """Whether a first row reads like a record. Taking it for the header would lose that record unnoticed."""
    cells = [cell.strip() for cell in header]
    if any(map(options.knows, cells)):
        return False
    if any(_SENTENCE_END.search(cell) and len(cell) > 4 for cell in cells):
        return True
    if len(cells) > 1:
        return any(len(cell.split()) > 7 for cell in cells)
    words = cells[0].lower().split()
    if len(words) > 1:
        return len(words) > 3 or (_NAME_WORDS.isdisjoint(words) and not cells[0].istitle())
    return not _NAME.fullmatch(cells[0]) or (len(cells[0]) > 8 and min(map(ord, cells[0])) >= 0x2E80)


def _lettered_columns(rows: list[Row]) -> list[str]:
    """A, B, C and so on for the inner columns, if the first row ends in one of these letters. No header does."""
    cells = [cell.strip() for cell in rows[0][1][: filled_width(rows[0][1])]] if rows else []
    letters = list(string.ascii_uppercase[: max(0, len(cells) - 2)])
    return letters if len(letters) > 1 and cells[-1] in letters and _share_fitting(len(cells), rows) > 0.5 else []


def _guess_quoting(head: str, delimiter: str) -> Dialect:
    """The dialect for this delimiter: whether a space follows it, and whether quotes are in use."""
    first = head.lstrip().partition("\n")[0]
    spaced = delimiter in ",;" and first.count(delimiter + " ") == first.count(delimiter) > 0
    table = Dialect(delimiter, spaced=spaced and not re.search(rf'{delimiter}[^ "\r\n]', re.sub(QUOTED, '""', head)))
    if delimiter != "\t":
        return table
    # TSV comes with and without quoting. A writer that quotes leaves no quote outside a quoted value.
    cell = rf'(?:{QUOTED}|[^"\t\n]*+)'
    plain = re.fullmatch(rf'(?:{cell}(?:\t|\r?\n))*+(?:{cell}|"[^"]*+(?:""[^"]*+)*+)', head) is None
    lines = [line.split("\t") for line in head.split("\n") if line.strip()]
    spans_lines = any("\n" in found[0] for found in re.finditer(QUOTED, head))
    return dataclasses.replace(table, quotes=not (plain or (spans_lines and are_whole_rows(lines[1:], len(lines[0])))))


def _first_rows(table: Dialect, head: str, first_line: int) -> list[Row]:
    rows = (
        (line, cells)
        for line, cells in table.rows(head.encode(errors="surrogateescape"), first_line)
        if cells is None or filled_width(cells)
    )
    # A broken line may be a long row that the head cuts short, and what follows it is then no row.
    whole = itertools.takewhile(lambda row: row[1], itertools.islice(rows, _SNIFFED_ROWS))
    return [(line, cells) for line, cells in whole if cells]


def _find_header(rows: list[Row], wanted: set[str]) -> tuple[float, int]:
    """A score for the delimiter that gave these rows, and the index of their header.

    Only rows of one cell can be a title. The first row with more is the header, even if later rows do not fit it.
    """
    if rows and len(rows[0][1]) == 1 and loose(rows[0][1][0]) in wanted:
        return 3, 0  # one column, whose name might otherwise pass for a title
    for index, (_, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        width = filled_width(cells)
        if width == 1:
            continue
        later = rows[index + 1 :]
        if index == 0:
            fit = _share_fitting(width, later) if later else 1
            return (1 + fit if fit > 0.5 else 0.5), 0
        fit = _share_fitting(width, later)
        if fit >= 0.9 and all(map(_is_name, cells)):
            return 1 + fit - index / 100, index
        break
    return 0, 0


def _is_name(cell: str) -> bool:
    return len(cell) <= 64 and not cell.startswith(" ") and not cell.rstrip().endswith((".", "!"))


def _share_fitting(width: int, rows: list[Row]) -> float:
    """The share of the rows that have this many columns, not counting blank cells at their ends."""
    return sum(filled_width(cells) <= width <= len(cells) for _, cells in rows) / max(1, len(rows))
