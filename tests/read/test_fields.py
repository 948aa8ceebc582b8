import datetime

import numpy as np
import pytest

from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.read import Field, Where

RECORD = {
    "title": "T",
    " Body": "B",
    "a.b": "literal",
    "a": {"b": "nested", "c": ["x", {"d": "y"}]},
    "n": 3,
    "no": None,
}


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("title", "T"),
        ("body", "B"),
        ("a.b", "literal"),
        ("A.c.0", "x"),
        ("a.c.-1.d", "y"),
        ("{title}\n{body}", "T\nB"),
        ("{{{n}}} {a.c.0}", "{3} x"),
    ],
)
def test_names_paths_and_patterns_give_text(spec, text):
    field = Field(spec, "text")
    assert field.text(RECORD) == field.get(RECORD) == text
    assert field.present(RECORD)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("no", "is null"),
        ("n", "is a number"),
        ("a", r"is an object.*\{text: a\.b\}"),
        ("a.c", "is a list"),
        ("a.c.2", r"found: a\.b, a\.c"),
        ("{title} {no}", '"no" field is null'),
        ("{title.__class__}", 'no "title.__class__" field'),
    ],
)
def test_what_is_not_text_is_a_bad_record(spec, message):
    with pytest.raises(BadRecord, match=message):
        Field(spec, "text").text(RECORD)


def test_a_missing_field_names_those_that_are_there():
    with pytest.raises(BadRecord) as caught:
        Field("text", "text").text({"body": "some words", "url": "u"})
    assert str(caught.value) == 'no "text" field (found: body, url). Check the name under fields.'
    with pytest.raises(BadRecord, match=r"Set fields: \{text: body\}"):
        Field("bodyy", "text").text({"body": "some words", "url": "u"})


def test_a_field_that_is_null_or_ambiguous_is_not_present():
    assert not Field("no", "text").present(RECORD)
    assert not Field("text", "text").present({"Text": "a", "TEXT": "b"})


def test_roots_cover_every_reading_of_a_path():
    assert Field("{a.b} {c}", "text").roots == Where({"a.b": 1, "c": 2}).roots == {"a", "a.b", "c"}


@pytest.mark.parametrize("spec", ["", "{a", "{}", "a}"])
def test_a_broken_pattern_is_refused(spec):
    with pytest.raises(TokenloomError):
        Field(spec, "text")


@pytest.mark.parametrize(
    ("condition", "kept", "left"),
    [
        ("en", ["en"], ["EN", None, 1]),
        (3, [3, 3.0, "3", " 3.0", np.int8(3)], [4, "x", None, ""]),
        ("007", ["007", 7], ["7"]),
        (True, [True, "TRUE", np.True_], [False, "false"]),
        (None, [None, ""], [0, "x"]),
        (["a", 2], ["a", "2"], ["b", 3]),
        ({"not in": ["a"], "!=": "b"}, ["c", None], ["a", "b"]),
        ({">=": 3, "<": 9}, [3, "8.5"], [9, "10", "-4"]),
        ({">": datetime.date(2020, 1, 1)}, ["2020-06-01", datetime.date(2021, 1, 1)], ["2019-12-31"]),
    ],
)
def test_where_keeps_what_meets_its_conditions(condition, kept, left):
    where = Where({"x": condition})
    assert [where.keeps({"x": value}) for value in kept + left] == [True] * len(kept) + [False] * len(left)


@pytest.mark.parametrize("record", [{}, {"x": None}, {"x": "many"}, {"x": float("nan")}, {"x": [1]}])
def test_what_where_cannot_compare_is_a_bad_record(record):
    with pytest.raises(BadRecord, match='"x" field'):
        Where({"x": {">": 1}}).keeps(record)


def test_an_earlier_condition_can_leave_out_nulls():
    assert not Where({"x": {"!=": None, ">": 1}}).keeps({"x": None})


@pytest.mark.parametrize(
    "spec", ["x > 1", {"x": {}}, {"x": {"=>": 1}}, {"x": {"in": 1}}, {"x": {"<": None}}, {"x": [[1]]}]
)
def test_a_bad_condition_is_refused(spec):
    with pytest.raises(TokenloomError, match=r"^where: "):
        Where(spec)
