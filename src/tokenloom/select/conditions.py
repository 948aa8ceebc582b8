"""select: keeps the documents whose kept columns and length meet conditions, without tokenizing anything again."""

import json
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.read import Where
from tokenloom.select.column_values import ColumnValues, refusal, require_column, shown
from tokenloom.select.fates import Candidates, ShardCandidates
from tokenloom.select.selection import Removal, Scope, Selection


def _tests(scope: Scope) -> list[tuple[Any, Any]]:
    try:
        return Where(scope.source.select or {}, "select").tests
    except TokenloomError as error:
        raise TokenloomError(f'Source "{scope.name}": {error}') from None


def _as_json(value: object) -> object:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else repr(value)


class Conditions(Selection):
    """Acts on every split. Conditions are tried in their order, so an earlier one can leave out what has no order."""

    key = "select"
    cause = "not_selected"
    counts = ("not_selected",)

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        if not scope.source.select:
            return []
        for field, _ in _tests(scope):
            require_column(scope, field.spec, self.key)
        return names

    def settings(self, scope: Scope, split: str) -> Any:
        return json.dumps(scope.source.select, default=_as_json)

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        for part in candidates:
            candidates.take_out(part.ids[_first_failures(scope, part) >= 0])

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        rows = np.array([row])
        part = ShardCandidates(shard, scope.stores[scope.name].shard(shard), rows, rows)
        name = _tests(scope)[_first_failures(scope, part)[0]][0].spec
        value = ColumnValues.of(part, name).categories()[0][0]
        condition = (scope.source.select or {})[name]
        return f"Its {name} is {shown(value)}, which does not pass select: {{{name}: {condition}}}."

    def review(self, scope: Scope, removal: Removal) -> str | None:
        if removal.documents < removal.total:
            return None
        return f"select leaves none of its {removal.total:,} {removal.split} documents, so it has no such split."

    def remedy(self, scope: Scope) -> str:
        return f"No document passes select: {scope.source.select}. Loosen it."


def _first_failures(scope: Scope, part: ShardCandidates) -> Array:
    """For each document, the number of the first test that it fails, or -1."""
    failures = np.full(len(part.rows), -1, np.int16)
    left = np.arange(len(part.rows))
    for number, (field, test) in enumerate(_tests(scope)):

        def refuse(at: int, value: Any, name: str = field.spec, test: Any = test, left: Any = left) -> TokenloomError:
            remedy = f'Put a condition before it that leaves such values out, as in {{{name}: {{"!=": null, ...}}}}.'
            problem = f'"{name}" is {shown(value)}, which cannot be compared with {test.shown}. {remedy}'
            return refusal(scope, part, int(part.rows[left[at]]), "select", problem)

        passing = ColumnValues.of(part, field.spec)[left].passing(test, refuse)
        failures[left[~passing]] = number
        left = left[passing]
        if not len(left):
            break
    return failures
