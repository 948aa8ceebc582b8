import csv
import io
import random

import pytest

from tokenloom.errors import TokenloomError, TokenloomWarning

ROWS = [{"text": "Hello, world", "label": "007"}, {"text": 'a "b"\nc; d', "label": "NA"}, {"text": "null", "label": ""}]


def written(rows, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_the_delimiter_is_found_and_text_is_never_retyped(read, name, delimiter, quoting):
    result = read(name, written(ROWS, delimiter=delimiter, quoting=quoting))
    assert (result.values, result.lines, result.problems) == (ROWS, [2, 3, 5], [])


@pytest.mark.parametrize("chunk", [1, 30, 400])
def test_blocks_never_end_inside_quotes(read, chunk):
    rng = random.Random(chunk)
    rows = [{"n": str(n), "text": "".join(rng.choices('",\n\n é;', k=rng.randrange(15)))} for n in range(200)]
    result = read("a.csv", written(rows), chunk=chunk)
    assert (result.values, result.lines) == (rows, read("a.csv").lines)
    assert len(result.chunks) > 3


@pytest.mark.parametrize("title", ["Export\n", "Export,\n,\n", "Export\nMade today\n\n", '"Export, 2024"\n'])
def test_a_title_above_the_header_is_left_out_with_a_warning(read, title):
    with pytest.warns(TokenloomWarning, match="title"):
        result = read("a.csv", title + written(ROWS), chunk=3)
    assert (result.values, result.lines[0]) == (ROWS, title.count("\n") + 2)


def test_a_header_is_never_left_out_because_the_rows_are_wider(read):
    result = read("a.csv", "word,gloss\n" + "cat,pet,small\n" * 20)
    assert result.values == []
    assert "3 values for 2 columns (word, gloss)" in result.problems[0][1]


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\na;b\n1;x\n",
        "\n\na,b\n\n,\n1,x\n,,\n",
        "a,b,,\n1,x,,\n",
        "a,b\n1,x,\n",
        'a, b\n1, "x"\n',
        " a ,b \n1,x",
    ],
)
def test_what_spreadsheets_and_people_add_is_ignored(read, content):
    result = read("a.csv", content)
    assert (result.values, result.problems) == ([{"a": "1", "b": "x"}], [])


def test_one_column_is_not_split_at_what_its_text_holds(read):
    texts = ["a; b", "c; d", "e, f", "g; h"]
    assert read("a.csv", written([{"text": text} for text in texts])).texts == texts
    texts = ["a; b", "c; d", "g; h"]
    assert read("a.csv", written([{"text": text} for text in texts])).texts == texts


def test_a_wanted_name_is_never_taken_for_a_title(read):
    assert read("a.csv", "text\na;b\nc;d\n", wanted=frozenset({"text"})).texts == ["a;b", "c;d"]


def test_rows_may_end_with_a_carriage_return_alone(read):
    assert read("a.csv", written(ROWS).replace("\r\n", "\r")).values == ROWS


def test_a_table_without_a_header_takes_its_names_from_columns(read):
    assert read("a.csv", "a;1\nb;2\n", columns=("text", "n")).texts == ["a", "b"]


def test_tsv_that_does_not_quote_keeps_its_quotes(read):
    texts = ['"Hello"', '"open', 'a 5" disk', '"Yes," he said']
    assert read("a.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in texts), chunk=9).texts == texts


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"x,y,z", "3 values for 2 columns"),
        (b"x", "1 value for 2 columns"),
        (b'"open,1', "quote"),
        (b'"x" y,1', "quote"),
        (b"caf\xe9,1", "UTF-8"),
        (b"text,n", "repeats the header"),
    ],
)
def test_a_bad_row_does_not_lose_its_neighbours(read, chunk, line, cause):
    result = read("a.csv", b'text,n\n5" disk,1\n' + line + b'\nb,2\n"c\nd",3\n', chunk=chunk)
    assert (result.texts, result.lines) == (['5" disk', "b", "c\nd"], [2, 4, 5])
    assert [(number, cause in message) for number, message in result.problems] == [(3, True)]


def test_a_value_may_be_longer_than_what_is_sniffed(read):
    rows = [{"n": "1", "text": "a;b,c\n" * 50_000}, {"n": "2", "text": "x"}]
    assert read("a.csv", written(rows, delimiter=";"), chunk=1000).values == rows


def test_two_columns_of_one_name_are_refused_where_they_are_used(read):
    assert read("a.csv", "x,text,x\n1,a,2\n", wanted=frozenset({"text"})).texts == ["a"]
    with pytest.raises(TokenloomError, match='two columns are named "x"'):
        read("a.csv")


def test_the_header_is_part_of_every_digest(read):
    first, second = (read("a.csv", header + "1,2\n" * 9, chunk=8).digests for header in ("a,b\n", "b,a\n"))
    assert not set(first) & set(second)
