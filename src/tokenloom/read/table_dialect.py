"""Parses the rows of a CSV or TSV file whose delimiter and header are known. Every value stays text."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.read import regular_table
from tokenloom.read.chunk import MAX_RECORD_BYTES, MOST_FOR_ARRAYS, Records
from tokenloom.read.columns import Column, Columns
from tokenloom.read.cutting import Parser
from tokenloom.read.encoding import escaped_byte, not_utf8

QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
decode_leniently = operator.methodcaller("decode", "utf-8", "surrogateescape")


@dataclass(frozen=True)
class Dialect:
    """The layout of one table, and the parser of its rows. Its records start on line `data_line`."""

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
        # 1. Run csv.reader over `ahead`, and count the lines that are `done`.
        # 2. In TSV, quotes that would join lines which are each a whole row are only text, so split those lines.
        # 3. At a broken quote, take that one line from `behind`, and start a new reader on the line after it.
        ahead = io.BytesIO(data)
        behind = io.BytesIO(data)
        done = 0
        lines = list[bytes]()
        while ahead.seek(behind.tell()) < len(data):
            start = done
            reader = csv.reader(
                map(decode_leniently, ahead),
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
                        apart = [decode_leniently(line).split("\t") for line in lines[done : done + count]]
                        if are_whole_rows(apart, len(self.header or self.names)):
                            yield from enumerate(apart, first_line + done)
                            done += count
                            continue
                    yield first_line + done, cells
                    done += count
                return
            except csv.Error:
                broken = decode_leniently(next(itertools.islice(behind, done - start, None))).removesuffix("\n")
                yield first_line + done, broken.split("\t") if self.delimiter == "\t" else None
                done += 1

    def parse(self, data: bytes | bytearray, first_line: int) -> Records:
        return self.parse_regular(data, first_line) or self.parse_each(data, first_line)

    def parse_regular(self, data: bytes | bytearray, first_line: int) -> Records | None:
        """Parses all rows at once. None if any is bad or blank, or could be read in another way."""
        if not self._suits_arrays(data) or not (cells := regular_table.split_cells(data, self.delimiter, self.quotes)):
            return None
        if self.delimiter == "\t" and cells.lines[-1] > len(cells.widths):  # its quotes may be only text
            return None
        lines = cells.lines[:-1] + first_line
        above = int(lines.searchsorted(self.data_line))
        width = len(self.names)
        if above == len(lines) or (cells.widths[above:] != width).any():
            return None
        start = int(cells.widths[:above].sum())
        try:
            columns = [Column.checked(cells.values[start + at :: width]) for at in range(width)]
        except UnicodeDecodeError:
            return None
        # A blank row and a repeated header both show in their first cell.
        first = columns[0].texts
        suspects = {*filter(str.isspace, first), "", *self.header[:1]}
        for row in np.flatnonzero(np.frombuffer(bytes(map(suspects.__contains__, first)), bool)).tolist():
            values = [column.texts[row] for column in columns]
            if not filled_width(values) or (width > 1 and tuple(values) == self.header):
                return None
        return Records(Columns(dict(zip(self.names, columns, strict=True))), lines[above:], untyped=True)

    def _suits_arrays(self, data: bytes | bytearray) -> bool:
        return not self.spaced and len(data) <= MOST_FOR_ARRAYS

    def parse_each(self, data: bytes | bytearray, first_line: int) -> Records:
        """The general way, which reports each bad row."""
        try:
            valid = data.isascii() or bool(data.decode())
        except UnicodeDecodeError:
            valid = False
        values = []
        lines = []
        problems = []
        names = self.names
        header = list(self.header)
        width = len(self.names)
        for line, cells in self.rows(data, first_line):
            if line < self.data_line:
                continue
            if cells is None:
                problems.append(
                    (line, 'a quote is not closed where its value ends. Write a quote inside quotes as "".')
                )
            elif not (cells and cells[0].strip()) and not filled_width(cells):
                continue
            elif not valid and (byte := escaped_byte("".join(cells))) is not None:
                problems.append((line, not_utf8(byte)))
            elif len(cells) != width and not filled_width(cells) <= width <= len(cells):
                problems.append((line, self._wrong_width(len(cells))))
            elif cells == header and width > 1:
                problems.append((line, "repeats the header, as files that were joined do. Remove the line."))
            else:
                values.append(dict(zip(names, cells, strict=False)))
                lines.append(line)
        return Records(values, lines, problems, untyped=True)

    def boundary(self, buffer: bytearray, last: bool) -> tuple[int, Parser]:
        end = len(buffer) if last else self._end_of_rows(buffer)
        return end, self

    def _end_of_rows(self, buffer: bytearray) -> int:
        """The offset after the last whole row. A line with a broken quote counts as one row, as in `rows`."""
        if not self.quotes or b'"' not in buffer:
            return buffer.rfind(b"\n") + 1
        end = regular_table.end_of_rows(buffer, self.delimiter) if self._suits_arrays(buffer) else None
        return self.end_of_any_rows(buffer) if end is None else end

    def end_of_any_rows(self, buffer: bytearray) -> int:
        """The general way to find that offset in a table with quotes."""
        delimiter = re.escape(self.delimiter)
        space = " *+" if self.spaced else ""
        cell = rf'{space}(?:{QUOTED}|(?!")[^{delimiter}\n]*+)'
        rows = re.compile(rf"(?:{cell}(?:{delimiter}{cell})*+\r*\n){{1,1000}}".encode())
        broken = re.compile(rf"(?=(?:{cell}{delimiter})*+{space}{QUOTED}\r*[^{delimiter}\r\n]).*\n".encode())
        end = 0
        while found := rows.match(buffer, end) or broken.match(buffer, end):
            end = found.end()
        return end

    def _wrong_width(self, count: int) -> str:
        advice = f"Put quotes around values that hold {self.delimiter!r}" if count > len(self.names) else "Fill it up"
        values = "values" if count > 1 else "value"
        columns = "columns" if len(self.names) > 1 else "column"
        return (
            f"the row has {count} {values} for {len(self.names)} {columns} "
            f"({', '.join(self.names[:12])}). {advice}, or set delimiter."
        )


def are_whole_rows(lines: list[list[str]], width: int) -> bool:
    """Whether the lines between two quotes of a TSV file are each a row, so that the quotes are only text."""
    if width < 2 or not all(len(cells) == width and cells[0].strip() for cells in lines):
        return False
    # A table inside one value does not go on numbering the rows.
    return len({cells[0].isdecimal() for cells in lines}) == 1


def filled_width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)
