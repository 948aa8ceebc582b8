"""What `select`, `repeat` and `group_by` see of a document: one value of a kept column, or its length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.select.fates import ShardCandidates
from tokenloom.select.selection import Scope
from tokenloom.store.kept_columns import KeptColumns, whole_column

LENGTH = "length"


def require_column(scope: Scope, name: str, key: str) -> None:
    """Raises unless the source has this column, with one value for each document."""
    if name == LENGTH:
        return
    start = f'Source "{scope.name}": {key}'
    kept = KeptColumns(scope.stores[scope.name]).require(name, start)
    if kept.per == "token" or kept.shape:
        raise TokenloomError(f'{start}: "{name}" has a list for each document. Keep a number or a text to go by.')


@dataclass(frozen=True)
class ColumnValues:
    """Those of some documents of one shard."""

    numbers: Array
    """The values themselves, or places in `distinct`."""
    distinct: list[Any] | None

    @classmethod
    def of(cls, part: ShardCandidates, name: str) -> "ColumnValues":
        if name == LENGTH:
            return cls(part.lengths, None)
        numbers, distinct = whole_column(part.shard, name)
        if numbers.ndim > 1:  # in a column of mixed values, this shard has only lists
            return cls(np.arange(len(part.rows)), numbers[part.rows].tolist())
        return cls(part.own(numbers), distinct)

    def __getitem__(self, at: Array) -> "ColumnValues":
        return ColumnValues(self.numbers[at], self.distinct)

    def categories(self) -> tuple[list[Any], Ints]:
        """The distinct values among them, and the place of each document's."""
        if self.distinct is None:
            found, places = np.unique(self.numbers, return_inverse=True)
            return found.tolist(), places
        present = np.bincount(self.numbers, minlength=len(self.distinct)) > 0
        return [self.distinct[at] for at in np.flatnonzero(present)], (np.cumsum(present) - 1)[self.numbers]

    def passing(self, test: Any, refuse: Callable[[int, Any], Exception]) -> Array:
        """Flags those that pass one of `Where.tests`. `refuse` gives the error for a document that has no order."""
        if self.distinct is None:
            try:
                return test.holds_for(self.numbers)
            except TypeError:
                at = int(np.argmax(np.isnan(self.numbers)))
                raise refuse(at, self.numbers[at].item()) from None
        values, places = self.categories()
        flags = np.zeros(len(values), bool)
        for number, value in enumerate(values):
            try:
                flags[number] = test.holds(value)
            except TypeError:
                raise refuse(int(np.argmax(places == number)), value) from None
        return flags[places]


def refusal(scope: Scope, part: ShardCandidates, row: int, key: str, problem: str) -> TokenloomError:
    """An error about one document, with its file and line."""
    file, line = scope.stores[scope.name].origin(part.number, row)
    return TokenloomError(f'Source "{scope.name}": {file}:{line}: {key}: {problem}')


def shown(value: Any) -> str:
    return "null" if value is None or value != value else f"{value!r:.60}"
