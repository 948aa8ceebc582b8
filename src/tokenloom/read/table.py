"""CSV and TSV. Every value stays the text that was written."""

import csv
import dataclasses
import io
import itertools
import json
import operator
import re
import string
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.read.block import MAX_RECORD_BYTES, Block, Records
from tokenloom.read.cutting import Parser, cut_blocks
from tokenloom.read.encoding import escaped_byte, not_utf8
from tokenloom.read.inputs import ReadOptions
from tokenloom.read.names import loose
from tokenloom.read.stream import HEAD_BYTES, TextStream

_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_SNIFFED_ROWS = 60
_MOST_TITLE_ROWS = 10
_NAME = re.compile(r"[\w.#:/()-]{1,40}")
_NAME_WORDS = frozenset({"text", "texts", "sentence", "sentences", "content", "review", "comment", "body", "message"})
_SENTENCE_END = re.compile(r"""\w[.!?。！？]+["')]?\Z""")

_decode = operator.methodcaller("decode", "utf-8", "surrogateescape")

Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Dialect:
    """How a table is written. Its records start on line `data_line`."""

    delimiter: str
    quotes: bool = True
    spaced: bool = False  # a space follows each delimiter
    names: tuple[str, ...] = ()
    header: tuple[str, ...] = ()
    data_line: int = 1

    def rows(self, data: bytes | bytearray, first_line: int) -> Iterator[tuple[int, list[str] | None]]:
        """Each row with its line. A line whose quotes are broken gives None, and reading goes on from the next."""
        if csv.field_size_limit() < MAX_RECORD_BYTES:
            csv.field_size_limit(MAX_RECORD_BYTES)  # the module has no limit per reader
        data = bytes(data.replace(b"\r\n", b"\n") if b"\r" in data else data)
        ahead, behind = io.BytesIO(data), io.BytesIO(data)  # the second stays put, to find a broken line again
        done, lines = 0, list[bytes]()
        while ahead.seek(behind.tell()) < len(data):
            start = done
            reader = csv.reader(
                map(_decode, ahead),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
                skipinitialspace=self.spaced,
                strict=True,
            )
            try:
                for cells in reader:
                    count = start + reader.line_num - done
                    if count > 1 and self.delimiter == "\t":
                        lines = lines or data.split(b"\n")
                        apart = [_decode(line).split("\t") for line in lines[done : done + count]]
                        if _are_whole_rows(apart, len(self.header or self.names)):
                            yield from enumerate(apart, first_line + done)
                            done += count
                            continue
                    yield first_line + done, cells
                    done += count
                return
            except csv.Error:
                broken = _decode(next(itertools.islice(behind, done - start, None))).removesuffix("\n")
                yield first_line + done, broken.split("\t") if self.delimiter == "\t" else None
                done += 1

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        try:
            valid = data.isascii() or bool(data.decode())
        except UnicodeDecodeError:
            valid = False
        values, lines, problems = [], [], []
        names, header, width = self.names, list(self.header), len(self.names)
        for line, cells in self.rows(data, first_line):
            if line < self.data_line:
                continue
            if cells is None:
                problems.append(
                    (line, 'a quote is not closed where its value ends. Write a quote inside quotes as "".')
                )
            elif not (cells and cells[0].strip()) and not _width(cells):
                continue
            elif not valid and (byte := escaped_byte("".join(cells))) is not None:
                problems.append((line, not_utf8(byte)))
            elif len(cells) != width and not _width(cells) <= width <= len(cells):
                problems.append((line, self._wrong_width(len(cells))))
            elif cells == header and width > 1:
                problems.append((line, "repeats the header, as files that were joined do. Remove the line."))
            else:
                values.append(dict(zip(names, cells, strict=False)))
                lines.append(line)
        return Records(values, lines, problems)

    def boundary(self, buffer: bytearray, last: bool) -> tuple[int, Parser]:
        return len(buffer) if last else self._end_of_rows(buffer), self

    def _end_of_rows(self, buffer: bytearray) -> int:
        if not self.quotes or b'"' not in buffer:
            return buffer.rfind(b"\n") + 1
        delimiter, space = re.escape(self.delimiter), " *+" if self.spaced else ""
        cell = rf'{space}(?:{_QUOTED}|(?!")[^{delimiter}\n]*+)'
        rows = re.compile(rf"(?:{cell}(?:{delimiter}{cell})*+\r*\n){{1,1000}}".encode())
        broken = re.compile(rf"(?=(?:{cell}{delimiter})*+{space}{_QUOTED}\r*[^{delimiter}\r\n]).*\n".encode())
        end = 0
        while found := rows.match(buffer, end) or broken.match(buffer, end):
            end = found.end()
        return end

    def _wrong_width(self, count: int) -> str:
        advice = f"Put quotes around values that hold {self.delimiter!r}" if count > len(self.names) else "Fill it up"
        return (
            f"the row has {count} value{'s' * (count > 1)} for {len(self.names)} column{'s' * (len(self.names) > 1)} "
            f"({', '.join(self.names[:12])}). {advice}, or set delimiter."
        )


def _are_whole_rows(lines: list[list[str]], width: int) -> bool:
    """Whether the lines between two quotes of a TSV file are each a row, so that the quotes are only text."""
    if width < 2 or not all(len(cells) == width and cells[0].strip() for cells in lines):
        return False
    # A table inside one value does not go on numbering the rows.
    return len({cells[0].isdecimal() for cells in lines}) == 1


def blocks(
    stream: TextStream, options: ReadOptions, usual: str, size: int, wanted: frozenset[str] | None
) -> Iterator[Block]:
    keys = {loose(name) for name in wanted or ()}
    table = _sniff(stream, options, usual, keys or {loose(name) for name in options.named | options.usual})
    names = [name for name in table.names if wanted is None or loose(name) in keys]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise TokenloomError(f'{stream.file.name}: two columns are named "{twice}". Rename one of them.')
    return cut_blocks(stream, size, table.boundary, "Look for a quote that is never closed.")


def _sniff(stream: TextStream, options: ReadOptions, usual: str, wanted: set[str]) -> Dialect:
    """Find the delimiter and the header from the first rows."""
    head = _decode(stream.head)
    if len(stream.head) == HEAD_BYTES and "\n" in head:
        head = head[: head.rindex("\n") + 1]
    delimiter, first_line = options.delimiter, 1
    if hint := re.match(r'"?sep=([\t -!#-~])"?[,;]*\r?\n', head):  # Excel's way to name the delimiter
        delimiter, first_line, head = delimiter or hint[1], 2, head[hint.end() :]
    candidates = [_dialect(head, each) for each in dict.fromkeys(delimiter or usual + ",;\t|")]
    samples = [(table, _sample(table, head, first_line)) for table in candidates]
    if options.columns:
        width = len(options.columns)
        table, _ = max(samples, key=lambda sample: _fit(width, sample[1]))
        return dataclasses.replace(table, names=tuple(options.columns), data_line=first_line)
    for table, rows in samples if options.quiz else ():
        if letters := _quiz_letters(rows):
            return dataclasses.replace(table, names=("question", *letters, "answer"), data_line=first_line)
    table, rows = max(samples, key=lambda sample: _find_header(sample[1], wanted)[0])
    if not rows:
        if _width(re.split(r"[,;|\s]", head)) or len(stream.head) == HEAD_BYTES:
            raise TokenloomError(f"{stream.file.name}: has no header that can be read. Add one, or set columns.")
        return dataclasses.replace(table, data_line=first_line)
    index = _find_header(rows, wanted)[1]
    if _is_data(rows[index][1][: _width(rows[index][1])], options):  # a title above a lone column
        lone = (
            at for at, (_, row) in enumerate(rows[: _MOST_TITLE_ROWS + 1]) if _width(row) == 1 and options.knows(row[0])
        )
        index = next(lone, index)
    line, cells = rows[index]
    if (byte := escaped_byte("".join(cells))) is not None:
        raise TokenloomError(f"{stream.file.name}:{line}: {not_utf8(byte)}")
    if _is_data(cells[: _width(cells)], options):
        if _fit(_width(cells), rows) <= 0.5:
            raise TokenloomError(
                f"{stream.file.name}:{line}: is no header of the rows below it. Remove it, or set delimiter."
            )
        names, named = (
            "[NAME, ...] with a name for each, such as text, prompt or label",
            "name its columns under fields",
        )
        if _width(cells) == 1:
            names, named = "[text]", f"set fields: {{text: {json.dumps(cells[0].strip(), ensure_ascii=False)}}}"
        raise TokenloomError(
            f"{stream.file.name}:{line}: {printable(table.delimiter.join(cells)[:80])!r} looks like data, and not like "
            f"a header. If there is no header, set columns: {names}. If this is one, {printable(named[:300])}."
        )
    if index:
        warnings.warn(
            f"{stream.file.name}: took line {line} for the header and left out the title above it. "
            "If that is wrong, set delimiter or columns.",
            TokenloomWarning,
            stacklevel=2,
        )
    width = max(_width(cells), *(min(_width(row), len(cells)) for _, row in rows[index:]))
    return dataclasses.replace(
        table,
        names=tuple(cell.strip() or f"column {number}" for number, cell in enumerate(cells[:width], 1)),
        header=tuple(cells),
        data_line=line + 1 + "".join(cells).count("\n"),
    )


def _is_data(header: list[str], options: ReadOptions) -> bool:
    """A lone column is read as text whatever its name, so that name has to look like one."""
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


def _quiz_letters(rows: list[Row]) -> list[str]:
    """The names of the choices, if the first row is already a question with its answer. No header ends like that."""
    cells = [cell.strip() for cell in rows[0][1][: _width(rows[0][1])]] if rows else []
    letters = list(string.ascii_uppercase[: max(0, len(cells) - 2)])
    return letters if len(letters) > 1 and cells[-1] in letters and _fit(len(cells), rows) > 0.5 else []


def _dialect(head: str, delimiter: str) -> Dialect:
    first = head.lstrip().partition("\n")[0]
    spaced = delimiter in ",;" and first.count(delimiter + " ") == first.count(delimiter) > 0
    table = Dialect(delimiter, spaced=spaced and not re.search(rf'{delimiter}[^ "\r\n]', re.sub(_QUOTED, '""', head)))
    if delimiter != "\t":
        return table
    # TSV comes with and without quoting. A writer that quotes leaves no quote outside a quoted value.
    cell = rf'(?:{_QUOTED}|[^"\t\n]*+)'
    plain = re.fullmatch(rf'(?:{cell}(?:\t|\r?\n))*+(?:{cell}|"[^"]*+(?:""[^"]*+)*+)', head) is None
    lines = [line.split("\t") for line in head.split("\n") if line.strip()]
    spans_lines = any("\n" in found[0] for found in re.finditer(_QUOTED, head))
    return dataclasses.replace(table, quotes=not (plain or (spans_lines and _are_whole_rows(lines[1:], len(lines[0])))))


def _sample(table: Dialect, head: str, first_line: int) -> list[Row]:
    rows = (
        (line, cells)
        for line, cells in table.rows(head.encode(errors="surrogateescape"), first_line)
        if cells is None or _width(cells)
    )
    # A broken line may be a long row that the head cuts short, and what follows it is then no row.
    whole = itertools.takewhile(lambda row: row[1], itertools.islice(rows, _SNIFFED_ROWS))
    return [(line, cells) for line, cells in whole if cells]


def _find_header(rows: list[Row], wanted: set[str]) -> tuple[float, int]:
    """How well the rows fit under their header, and which of them it is: the first that most later ones fit under."""
    if rows and len(rows[0][1]) == 1 and loose(rows[0][1][0]) in wanted:
        return 3, 0  # one column, whose name might otherwise pass for a title
    for index, (_, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        width, later = _width(cells), rows[index + 1 :]
        fit = _fit(width, later) if later else float(index == 0)
        if width > 1 and (fit > 0.5 if index == 0 else fit >= 0.9 and all(map(_is_name, cells))):
            return 1 + fit - index / 100, index
    return 0.5 if rows and _width(rows[0][1]) > 1 else 0, 0


def _is_name(cell: str) -> bool:
    return len(cell) <= 64 and not cell.startswith(" ") and not cell.rstrip().endswith((".", "!"))


def _fit(width: int, rows: list[Row]) -> float:
    return sum(_width(cells) <= width <= len(cells) for _, cells in rows) / max(1, len(rows))


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)
