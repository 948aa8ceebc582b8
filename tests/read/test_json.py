import json
import random

import pytest

from tokenloom.errors import TokenloomError
from tokenloom.read import MAX_DEPTH, cutting, json_array


def awkward_records(count, seed=0):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices('\\\\""{}[],:\n\r é😀\u2028a', k=rng.randrange(12)))

    return [{"n": n, "text": text(), "more": [{text(): [text()]}] * rng.randrange(3)} for n in range(count)]


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(("portion", "chunk"), [(1, 1), (100, 7), (1000, 300), (1 << 30, 1 << 20)])
def test_records_and_lines_do_not_depend_on_where_jsonl_is_cut(read, portion, chunk):
    records = awkward_records(100)
    result = read("a.jsonl", as_lines(records).replace("\n", "\r\n\n").rstrip(), portion=portion, chunk=chunk)
    assert (result.values, result.lines, result.problems) == (records, list(range(1, 200, 2)), [])
    assert (result.portions > 1) == (portion < 1 << 30)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("chunk", "window"), [(1, 1), (3, 64), (500, 7), (1 << 20, 1 << 20)])
def test_an_array_is_cut_only_between_records(read, monkeypatch, indent, chunk, window):
    monkeypatch.setattr(json_array, "_WINDOW", window)
    records = awkward_records(25, seed=chunk)
    content = "\n" + json.dumps(records, indent=indent) + "\n\n"
    result = read("a.json", content, portion=100, chunk=chunk)
    assert (result.values, result.problems, result.portions) == (records, [], 1)
    starts = [number for number, line in enumerate(content.split("\n"), 1) if line == "  {"]
    assert result.lines == (starts if indent else [2] * 25)
    assert (len(result.chunks) > 1) == (chunk < 1 << 20)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.JSON"])
@pytest.mark.parametrize(
    "write",
    [as_lines, json.dumps, lambda records: "\n".join(json.dumps(record, indent=1) for record in records)],
    ids=["lines", "array", "indented objects"],
)
def test_the_content_decides_between_jsonl_and_json(read, name, write):
    records = awkward_records(20)
    assert read(name, write(records), portion=200, chunk=90).values == records


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text":', "not valid JSON"),
        (b'{"text": "x"} {"text": "y"}', "extra data"),
        (b"{'text': 'x'}", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "encoding"),
        (b"[1, 2]", "a list"),
        (b"null", "null"),
        (b'{"n": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"a":' * 5000 + b"1" + b"}" * 5000, "nested"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_line_does_not_lose_its_neighbours(read, name, first, line, cause):
    lines = [b'{"text": "a"}', b'{"text": "b"}']
    lines.insert(0 if first else 1, line)
    result = read(name, b"\n".join(lines))
    assert result.texts == ["a", "b"]
    ((number, message),) = result.problems
    assert number == (1 if first else 2)
    assert cause in message


def test_a_bad_element_does_not_lose_its_neighbours(read):
    result = read("a.json", '[\n{"text": "a"},\n{"text": oops},\n7,\n"b",\n]')
    assert (result.texts, result.lines) == (["a", "b"], [2, 5])
    assert [line for line, _ in result.problems] == [3, 4]


def test_nan_huge_numbers_and_lone_surrogates_are_read(read):
    content = '{"text": "a", "x": NaN, "y": -Infinity, "z": 1e999}\n{"text": "b\\ud83d \\ud83d\\ude00"}'
    assert read("a.jsonl", content).texts == ["a", "b\ufffd 😀"]


def test_joined_files_may_each_bring_a_byte_order_mark(read):
    assert read("a.jsonl", '\ufeff{"text": "a"}\n' * 3, portion=5).texts == ["a"] * 3


@pytest.mark.parametrize("chunk", [4, 1000])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n{"text": "b', "a.json:3: the array is never closed"),
        ('[\n{"text": "a"},\n{"text": "b},\n{"text": "c"}]', "a.json:3: .* past the end of the line"),
        ('[\n"a"\n]\n\n["b"]', "a.json:5: more follows"),
        ('{\n "text": "a"\n}\n}', "a.json:4: .* never opened"),
    ],
)
def test_broken_structure_is_refused_with_its_line(read, content, message, chunk):
    with pytest.raises(TokenloomError, match=message):
        read("a.json", content, chunk=chunk)


@pytest.mark.parametrize("content", ["", "\n \n", "[]", "[\n]\n"])
def test_a_file_may_have_no_records(read, content):
    result = read("a.json", content)
    assert (result.values, result.problems) == ([], [])


def test_nesting_is_allowed_up_to_the_limit(read):
    lines = ['{"a":' * depth + "1" + "}" * depth for depth in (MAX_DEPTH, MAX_DEPTH + 1, 1)]
    result = read("a.jsonl", "\n".join(lines))
    assert (result.lines, [line for line, _ in result.problems]) == ([1, 3], [2])


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("[", ",\n")])
def test_a_record_over_the_limit_is_refused_with_its_line(read, monkeypatch, start, end):
    monkeypatch.setattr(cutting, "MAX_RECORD_BYTES", 1000)
    content = start + "".join(json.dumps({"text": "x" * size}) + end for size in (900, 900, 900, 5000, 1))
    with pytest.raises(TokenloomError, match=r"a\.json:4: this record is over the limit"):
        read("a.json", content, portion=100, chunk=64)


def test_digests_follow_the_content_and_not_the_name(read):
    content = as_lines(awkward_records(50))
    digests = read("a.jsonl", content, chunk=500).digests
    assert read("b.jsonl", content, chunk=500).digests == digests
    edited = read("a.jsonl", content.replace('"n": 25', '"n": 52'), chunk=500).digests
    assert sum(a != b for a, b in zip(digests, edited, strict=True)) == 1


def test_a_line_of_megabytes_is_one_record_and_lends_its_fields_to_no_other(read):
    records = [{"text": "a"}, {"text": "b" * (3 << 20), "more": {"x": 1}}, {"text": "c", "more": {"y": 2}}]
    assert read("a.jsonl", as_lines(records)).values == records
