"""Tables and lines are parsed with arrays only where that equals parsing each row or line alone."""

import random
import sys

import pytest

from tokenloom.read.columns import Column, Columns, column_of, field_names
from tokenloom.read.regular_table import end_of_rows
from tokenloom.read.table_dialect import Dialect
from tokenloom.read.text import TextPieces

CELLS = [
    b"a",
    b"b",
    b"",
    b" ",
    "é".encode(),
    b'""',
    b'"a"',
    b'"a,\tb"',
    b'"""a"',
    b'"a\nb"',
    b'"\r\n"',
    b'"a\r"',
    b"\0",
]
STRAY = [b'"', b'""', b",", b"\t", b"\n", b"\r", b"\r\n", b" ", b"\xff", b"\xfe", b"\xc3", b"\xa9", b"x"]


def outcome(records):
    return list(records.values), list(records.lines), records.problems, records.untyped


def tables(count):
    """Sound tables, half of them with a few stray bytes, and some cut short."""
    rng = random.Random(0)
    for _ in range(count):
        names = ("a", "b", "c")[: rng.randrange(1, 4)]
        header = rng.choice([names, (), (*names, "")])
        dialect = Dialect(
            rng.choice(",,\t"), rng.random() < 0.8, rng.random() < 0.1, names, header, rng.randrange(6, 10)
        )
        rows = [dialect.delimiter.encode().join(rng.choices(CELLS, k=len(names))) for _ in range(rng.randrange(5))]
        data = bytearray(rng.choice([b"\n", b"\r\n"]).join([*rows, *[b""] * rng.randrange(2)]))
        for _ in range(rng.choice([0, 0, 1, 2])):
            at = rng.randrange(len(data) + 1)
            data[at:at] = rng.choice(STRAY)
        yield dialect, data[: rng.randrange(len(data) + 1)] if rng.random() < 0.2 else data


def test_a_regular_table_gives_the_records_and_lines_of_the_slow_way():
    taken = 0
    for dialect, data in tables(6000):
        if (fast := dialect.parse_regular(data, 7)) is not None:
            assert outcome(fast) == outcome(dialect.parse_each(data, 7)), (dialect, data)
            taken += 1
    assert taken > 1000


def test_a_regular_table_is_cut_where_the_slow_way_cuts_it():
    taken = 0
    for dialect, data in tables(6000):
        if not dialect.spaced and (end := end_of_rows(data, dialect.delimiter)) is not None:
            assert end == dialect.end_of_any_rows(data), (dialect, data)
            taken += 1
    assert taken > 3000


def test_lines_are_those_of_the_slow_way():
    rng = random.Random(0)
    parser = TextPieces(paragraphs=False)
    parts = [part.encode() for part in ("a", " ", "\n", "\n", "\r\n", "\r", "\0", "\xa0", "à", "\u3000", "あ")]
    for _ in range(3000):
        data = bytearray(b"".join(rng.choices([*parts * 9, b"\xff"], k=rng.randrange(12))))
        assert outcome(parser.parse(data, 7)) == outcome(parser.parse_each(data, 7)), data


def test_a_line_of_any_white_space_is_blank():
    spaces = filter(str.isspace, map(chr, range(sys.maxunicode + 1)))
    assert list(TextPieces(paragraphs=False).parse("\n".join(["a", *spaces]).encode(), 1).values) == [{"text": "a"}]


@pytest.mark.parametrize("names", ["a", "ab"])
def test_columns_read_like_a_list_of_records(names):
    records = [{name: f"{name}é{number}" for name in names} for number in range(3)]
    columns = Columns({name: Column([record[name].encode() for record in records]) for name in names})
    assert (list(columns), columns[1:], columns[-1], len(columns)) == (records, records[1:], records[-1], 3)
    for form in (records, columns):
        assert field_names(form) == set(names)
        assert column_of(form, "a").sizes.tolist() == [4, 4, 4]
        assert column_of(form, "A") is None
