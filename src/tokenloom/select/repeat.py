"""repeat: serves each training document a number of times in each pass, without copying a token.

The repeated split is a series of *layers*. Layer k lists, as extents, the documents that are served more than k times.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints, bounds, scramble
from tokenloom.cache.cache import Allocate, Cache
from tokenloom.errors import TokenloomError
from tokenloom.hashing import key
from tokenloom.read import Where
from tokenloom.recipe.row_keys import MOST_REPEATS, RepeatBy
from tokenloom.select.column_values import ColumnValues, refusal, require_column, shown
from tokenloom.select.fates import ShardCandidates
from tokenloom.select.opened import parts_of
from tokenloom.select.selection import Scope
from tokenloom.store.fingerprint import of_layers
from tokenloom.store.manifest import FIRST_DOCUMENT, SHARD
from tokenloom.store.paged import IndexArray
from tokenloom.store.shard import CONTENT
from tokenloom.store.split import describe, edges_of

_COMPARISON = re.compile(r"\s*([<>]=?)\s*(.+)")


def repeated_layers(scope: Scope, cache: Cache) -> Mapping[str, IndexArray]:
    """The arrays that a RepeatedIndex of the source's train split is made of."""
    repeat = scope.source.repeat
    files = scope.stores[scope.name]
    rule: object = repeat
    if isinstance(repeat, RepeatBy):
        require_column(scope, repeat.by, "repeat")
        rule = [repeat.by, None if repeat.times is None else list(repeat.times.items())]
    what = ["repeat", files.identity("train"), rule, scope.recipe.seed]
    return cache.shared_index(files.whole.manifest.splits["train"].fingerprint, what, functools.partial(_build, scope))


def _asked(scope: Scope, part: ShardCandidates, used: set[str]) -> Array:
    """The times that the recipe asks for each document, which may have fractions. Notes the keys that are `used`."""
    repeat = scope.source.repeat
    if not isinstance(repeat, RepeatBy):
        return np.full(len(part.rows), repeat)
    values = ColumnValues.of(part, repeat.by)

    def refuse(at: int, value: Any, left: Ints | None = None) -> TokenloomError:
        problem = f'"{repeat.by}" is {shown(value)}, which gives no number of times from 0 to {MOST_REPEATS:,}.'
        row = part.rows[at if left is None else left[at]]
        remedy = "List it first under times, or select others."
        if repeat.times is None:
            condition = '{"!=": null}' if shown(value) == "null" else "CONDITION"
            remedy = f"Mend it, or leave such documents out with select: {{{repeat.by}: {condition}}}."
        return refusal(scope, part, int(row), "repeat", f"{problem} {remedy}")

    if repeat.times is None:
        if values.distinct is not None:
            distinct, places = values.categories()
            for at, value in enumerate(distinct):
                if not isinstance(value, int | float):
                    raise refuse(int(np.argmax(places == at)), value)
            values = ColumnValues(np.array(distinct)[places], None)
        if len(bad := np.flatnonzero(~((values.numbers >= 0) & (values.numbers <= MOST_REPEATS)))):
            raise refuse(int(bad[0]), values.numbers[bad[0]].item())
        return values.numbers.astype(np.float64)
    asked = np.ones(len(part.rows))
    left = np.arange(len(part.rows))
    for spelled, times in repeat.times.items():
        found = _COMPARISON.fullmatch(spelled)
        condition = {found[1]: found[2]} if found else [spelled, None] if spelled == "null" else spelled
        ((_, test),) = Where({repeat.by: condition}, "repeat").tests
        matching = values[left].passing(test, functools.partial(refuse, left=left))
        if matching.any():
            used.add(spelled)
        asked[left[matching]] = times
        left = left[~matching]
    return asked


def _drawn(scope: Scope, part: ShardCandidates, asked: Array) -> Array:
    """Rounds each up with the chance of its fraction, by a draw that the seed and the document's text decide."""
    whole = asked.astype(np.int16)
    if (asked == whole).all():
        return whole
    draws = scramble(part.hashes[:, CONTENT] ^ np.uint64(key(scope.recipe.seed, "repeat"))) >> np.uint64(11)
    return whole + (draws < ((asked - whole) * 2.0**53).astype(np.uint64))


def _build(scope: Scope, allocate: Allocate) -> dict[str, Array]:
    files = scope.stores[scope.name]
    numbers = range(*files.manifest.splits["train"].shards)
    shards = [files.whole_shard(number) for number in numbers]
    taken = files.taken("train")
    # 1. Find the times of each document of the shards, 0 for those outside the split.
    edges = bounds([shard.rows("hashes") for shard in shards])
    every = allocate(int(edges[-1]) // 4 + 1).view(np.int16)[: edges[-1]]
    every[:] = 0
    times = np.split(every, edges[1:-1])
    used: set[str] = set()
    for part in parts_of(files, "train"):
        times[part.number - numbers.start][part.rows] = _drawn(scope, part, _asked(scope, part, used))
    layers = int(every.max())
    if not layers:
        raise TokenloomError(
            f'Source "{scope.name}": repeat serves none of its documents. Raise it, or leave them out with select.'
        )
    # 2. List each layer's extents, and the number in the split of each extent's first document.
    rows = bounds([sum(len(edges_of(own > layer)) // 2 for own in times) for layer in range(layers)])
    extents = allocate(7 * (int(rows[-1]) + 1)).reshape(-1, 7)
    firsts = allocate(int(rows[-1]))
    before_shard = bounds([int(np.count_nonzero(taken(number))) for number in numbers])
    totals = np.zeros(3, np.int64)
    filled = 0

    def append(part: Ints) -> None:
        nonlocal filled
        extents[filled : filled + len(part)] = part
        extents[filled : filled + len(part), :SHARD] += totals
        if filled < rows[layer + 1]:  # and else it is the layer's row of totals
            shard = int(part[0, SHARD])
            in_split = bounds(taken(shard))[part[:, FIRST_DOCUMENT]]
            firsts[filled : filled + len(part)] = before_shard[shard - numbers.start] + in_split
            filled += len(part)

    infos = []
    for layer in range(layers):
        infos.append(describe(shards, numbers.start, (own > layer for own in times), append))
        totals = extents[filled, :SHARD].copy()
    listed = scope.source.repeat.times if isinstance(scope.source.repeat, RepeatBy) else None
    return {
        "extents": extents,
        "firsts": firsts,
        "layers": rows,
        "sizes": np.array([totals[0], totals[1], sum(info.bytes for info in infos), infos[0].documents]),
        "fingerprint": np.frombuffer(bytes.fromhex(of_layers([info.fingerprint for info in infos])), np.uint8),
        "unused": np.array([spelled not in used for spelled in listed or ()] + [False]),
    }
