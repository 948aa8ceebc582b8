"""group_by: divides a store by the values of a column, each of which then is a source of its own."""

import functools
import json
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Array
from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.recipe.values import name_of_value
from tokenloom.select.column_values import ColumnValues, require_column
from tokenloom.select.fates import Candidates
from tokenloom.select.opened import apply_selection, parts_of
from tokenloom.select.selection import Scope, Selection
from tokenloom.store.files import StoreFiles

MOST_GROUPS = 256
"""Each is found by a pass over the column, and has a layout of its own."""


class _OneGroup(Selection):
    """Takes out the documents of all other groups."""

    key = "group_by"
    cause = "other_group"
    counts = ("in_other_groups",)

    def __init__(self, column: str, group: str) -> None:
        self._column = column
        self._group = group

    def splits(self, scope: Scope, names: list[str]) -> list[str]:
        return names

    def settings(self, scope: Scope, split: str) -> Any:
        return [self._column, self._group]

    def choose(self, scope: Scope, candidates: Candidates) -> None:
        for part in candidates:
            values, places = ColumnValues.of(part, self._column).categories()
            is_other = np.array([name_of_value(value) != self._group for value in values])
            candidates.take_out(part.ids[is_other[places]])

    def why(self, scope: Scope, split: str, shard: int, row: int) -> str:
        return f"It has another {self._column}."


def groups_of(scope: Scope, cache: Cache) -> dict[str, StoreFiles]:
    """For the name of each value of the source's `group_by`, its store narrowed to that value."""
    column = scope.source.group_by
    assert column is not None
    require_column(scope, column, "group_by")
    files = scope.stores[scope.name]
    splits = files.manifest.splits
    owner = files.whole.manifest.splits[min(splits)].fingerprint
    what = ["groups", column, [files.identity(split) for split in sorted(splits)]]
    listed = cache.shared_index(owner, what, functools.partial(_list_groups, scope, column))["names"]
    groups = {}
    for name in json.loads(listed[:].tobytes()):
        narrowed, _ = apply_selection(_OneGroup(column, name), scope, cache)
        groups[name] = replace(
            narrowed, manifest=msgspec.structs.replace(narrowed.manifest, counts=files.manifest.counts)
        )
    return groups


def _list_groups(scope: Scope, column: str, allocate: object) -> dict[str, Array]:
    files = scope.stores[scope.name]
    names: set[str] = set()
    for split in files.manifest.splits:
        for part in parts_of(files, split):
            names.update(map(name_of_value, ColumnValues.of(part, column).categories()[0][: MOST_GROUPS + 1]))
            if len(names) > MOST_GROUPS:
                raise TokenloomError(
                    f'Source "{scope.name}": group_by: "{column}" has over {MOST_GROUPS} values, which is the limit. '
                    "Keep a coarser field, or make one with a map."
                )
    return {"names": np.frombuffer(json.dumps(sorted(names)).encode(), np.uint8)}
