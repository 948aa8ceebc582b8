"""Keeping the records whose fields are equal to, among, or in order with given values."""

import datetime
import decimal
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord, TokenloomError, nearest
from tokenloom.read.fields import Field

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = ("==", "!=", *_ORDERS, "in", "not in")
_NUMBER = re.compile(r"\s*[-+]?(?:([0-9]{1,40})|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)\s*")
_TRUTH = {"true": True, "false": False}

Scalar = str | int | float | None


class Where:
    """The filter of a source's `where` key. A record is kept if it meets every condition.

    A condition is `{field: value}`, `{field: [a, b]}` or `{field: {">=": 3, "<": 9}}`.
    Two strings compare as strings. Beside a number or a boolean, a string is read as one, since CSV has no others.
    """

    def __init__(self, spec: Mapping[str, Any], key: str = "where") -> None:
        """`key` is the recipe's, for messages."""
        if not isinstance(spec, Mapping):
            raise TokenloomError(f"{key}: got {spec!r}. Give a map of field to value, such as {{language: en}}.")
        self.tests: list[tuple[Field, _Membership | _Comparison]] = []
        """Each tests one value with `holds`, and an array of numbers with `holds_for`."""
        for name, condition in spec.items():
            if not isinstance(condition, Mapping):
                condition = {"in" if isinstance(condition, list | tuple | set | frozenset) else "==": condition}
            if not condition:
                raise TokenloomError(f'{key}: "{name}" has no condition. Give one, such as {{">=": 3}}.')
            field = Field(str(name), key)
            self.tests += [
                (field, _make_test(key, field.spec, str(sign), operand)) for sign, operand in condition.items()
            ]
        self.specs = frozenset(field.spec for field, _ in self.tests)
        self.roots: frozenset[str] = frozenset(root for field, _ in self.tests for root in field.roots)

    def keeps(self, record: Mapping[str, Any]) -> bool:
        """Conditions are tried in the order given, so an earlier one can leave out what a later one would refuse."""
        for field, test in self.tests:
            value = field.get(record)
            try:
                if not test.holds(_scalar(value)):
                    return False
            except TypeError:
                shown = "null" if value is None else repr(value)[:60]
                raise BadRecord(
                    f'the "{field.spec}" field is {shown}, which cannot be compared with {test.shown}. '
                    "Mend the record, or change where."
                ) from None
        return True


class _Membership:
    """The test of `==`, `!=`, `in` and `not in`. `wanted` is False for the negative ones."""

    def __init__(self, operands: list[Scalar], wanted: bool) -> None:
        self.wanted = wanted
        self.shown = ", ".join(map(repr, operands[:5]))
        self.strings = {operand for operand in operands if isinstance(operand, str)}
        self.others = {operand for operand in operands if not isinstance(operand, str)}
        self.strings_as_numbers = {number for number in map(_number, self.strings) if number is not None}

    def holds(self, value: Scalar) -> bool:
        if not isinstance(value, str):
            found = value in self.others or value in self.strings_as_numbers
        else:
            found = value in self.strings
            if self.others and not found:  # an empty cell is how CSV writes null
                found = (number := _number(value)) in self.others and (number is not None or not value)
        return found == self.wanted

    def holds_for(self, numbers: Array) -> Array:
        """NaN stands for null."""
        found = np.zeros(len(numbers), bool)
        operands = [operand for operand in self.others | self.strings_as_numbers if operand is not None]
        for kind in (int, float):  # apart, so that no large whole number is rounded
            found |= np.isin(numbers, [operand for operand in operands if isinstance(operand, kind)])
        if None in self.others:
            found |= np.isnan(numbers)
        return found == self.wanted


class _Comparison:
    """The test of `<`, `<=`, `>` and `>=`. It raises TypeError for values that have no order."""

    def __init__(self, sign: str, operand: str | int | float) -> None:
        self.sign = sign
        self.operand = operand
        self.shown = repr(operand)

    def holds(self, value: Scalar) -> bool:
        operand: Scalar = self.operand
        if isinstance(value, str) != isinstance(operand, str):
            value, operand = (_number(each) if isinstance(each, str) else each for each in (value, operand))
        if value != value:
            raise TypeError("NaN has no order")
        return bool(_ORDERS[self.sign](value, operand))

    def holds_for(self, numbers: Array) -> Array:
        operand = _number(self.operand) if isinstance(self.operand, str) else self.operand
        if operand is None or np.isnan(numbers).any():
            raise TypeError("they have no order")
        return _ORDERS[self.sign](numbers, operand)


def _make_test(key: str, name: str, sign: str, operand: Any) -> _Membership | _Comparison:
    if sign not in _OPERATORS:
        raise TokenloomError(f'{key}: "{name}" has the unknown comparison "{sign}". {nearest(sign, _OPERATORS)}')
    many = sign.endswith("in")
    try:
        if many != isinstance(operand, list | tuple | set | frozenset):
            raise TypeError
        operands = [_scalar(each) for each in (operand if many else [operand])]
        if sign not in _ORDERS:
            return _Membership(operands, wanted=sign in ("==", "in"))
        if operands[0] is None:
            raise TypeError
        return _Comparison(sign, operands[0])
    except TypeError:
        needs = "a list of strings or numbers" if many else "one string or number"
        raise TokenloomError(f'{key}: "{name}" {sign} {operand!r} cannot be tested. Give {needs}.') from None


def _scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.number | np.bool_ | decimal.Decimal):
        return int(value) if isinstance(value, np.integer) else float(value)
    if isinstance(value, datetime.date):  # YAML and Parquet have dates where JSON and CSV have their ISO text
        return value.isoformat()
    raise TypeError(type(value))


def _number(text: str) -> int | float | None:
    if found := _NUMBER.fullmatch(text):
        return int(text) if found[1] else float(text)
    return _TRUTH.get(text.strip().lower())
