"""The kernels that merge streams by the time at which their rows are due: row by row, or by leaps."""

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.compiled import inlined, kernel


@kernel
def _product(a: np.uint64, b: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The high and low halves of a * b."""
    half = np.uint64(32)
    mask = np.uint64(0xFFFFFFFF)
    middle = (a >> half) * (b & mask) + (((a & mask) * (b & mask)) >> half)
    carry = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (carry >> half), a * b


@kernel
def _is_less(a: int, times: np.uint64, b: int, other_times: np.uint64) -> bool:
    """Whether a * times < b * other_times, where both factors are above 0."""
    if (a < 0) != (b < 0):
        return a < 0
    left = _product(np.uint64(abs(a)), times)
    right = _product(np.uint64(abs(b)), other_times)
    return right < left if a < 0 else left < right


@kernel
def merge(
    costs: Ints, heads: Ints, ends: Ints, spent: Ints, scales: Ints, fractions: Ints, weights: Array, count: int
) -> Ints:
    """Picks rows by due time, until it has `count` or a stream has no more on offer. Returns their indexes.

    Stream s offers costs[heads[s]:ends[s]], and its next row is due at dues[s] / weights[s]. `heads` and `spent` are
    moved past the picked rows.
    """
    picks = np.empty(count, np.int64)
    dues = scales * spent + fractions * costs[heads]
    for done in range(count):
        first = 0
        for other in range(1, len(heads)):
            if _is_less(dues[other], weights[first], dues[first], weights[other]):
                first = other
        picks[done] = heads[first]
        spent[first] += costs[heads[first]]
        heads[first] += 1
        if heads[first] == ends[first]:
            return picks[: done + 1]
        dues[first] = scales[first] * spent[first] + fractions[first] * costs[heads[first]]
    return picks


# The columns of a table of streams, and of the table of their odd rows, which are those that differ from the usual.
ROWS, COST, TARGETS, FIRST_ODD, END_ODD, SPENT, SCALE, FRACTION = range(8)
PLACE = 0
# The columns of the state of `leap`.
_HEAD, _ODD, _SPENT, _TARGETS, _NEXT_DUE, _LAST_DUE = range(6)


@inlined
def _move(state: Ints, streams: Ints, odd: Ints, s: int, head: int) -> None:
    """Makes `head` the next row of stream s, and works out when that and the row before it are due."""
    moved = head - state[s, _HEAD]
    at = state[s, _ODD]
    spent = state[s, _SPENT] + moved * streams[s, COST]
    targets = state[s, _TARGETS] + moved * streams[s, TARGETS]
    while at < streams[s, END_ODD] and odd[at, PLACE] < head:
        spent += odd[at, COST] - streams[s, COST]
        targets += odd[at, TARGETS] - streams[s, TARGETS]
        at += 1
    while at > streams[s, FIRST_ODD] and odd[at - 1, PLACE] >= head:
        at -= 1
        spent -= odd[at, COST] - streams[s, COST]
        targets -= odd[at, TARGETS] - streams[s, TARGETS]
    cost = odd[at, COST] if at < streams[s, END_ODD] and odd[at, PLACE] == head else streams[s, COST]
    last = odd[at - 1, COST] if at > streams[s, FIRST_ODD] and odd[at - 1, PLACE] == head - 1 else streams[s, COST]
    state[s, _HEAD] = head
    state[s, _ODD] = at
    state[s, _SPENT] = spent
    state[s, _TARGETS] = targets
    state[s, _NEXT_DUE] = streams[s, SCALE] * spent + streams[s, FRACTION] * cost
    state[s, _LAST_DUE] = streams[s, SCALE] * (spent - last) + streams[s, FRACTION] * last


@kernel
def leap(wanted: Ints, streams: Ints, odd: Ints, weights: Array) -> Ints:
    """Finds some rows of a merge of all the streams' ROWS, without merging those between them.

    For each of the rising numbers in `wanted` the result has the row's stream (-1 after the last row), its place there,
    and the targets of all rows before it. Floats only make the first guess, so the result is exact.
    """
    count = len(streams)
    rates = streams[:, ROWS] / streams[:, ROWS].sum()
    state = np.zeros((count, 6), np.int64)
    state[:, _ODD] = streams[:, FIRST_ODD]
    state[:, _SPENT] = streams[:, SPENT]
    found = np.empty((len(wanted), 3), np.int64)
    done = 0
    for number, goal in enumerate(wanted):
        # 1. Guess that each stream gives its usual part of the rows up to there.
        taken = 0
        for s in range(count):
            _move(state, streams, odd, s, min(streams[s, ROWS], state[s, _HEAD] + int((goal - done) * rates[s] + 0.5)))
            taken += state[s, _HEAD]
        # 2. Take the earliest row or put the latest back, until there are enough and no earlier one is left.
        while True:
            first = -1
            last = -1
            for s in range(count):
                if state[s, _HEAD] < streams[s, ROWS] and (
                    first < 0 or _is_less(state[s, _NEXT_DUE], weights[first], state[first, _NEXT_DUE], weights[s])
                ):
                    first = s
                if state[s, _HEAD] and (
                    last < 0 or not _is_less(state[s, _LAST_DUE], weights[last], state[last, _LAST_DUE], weights[s])
                ):
                    last = s
            is_early = False
            if taken == goal and first >= 0 and last >= 0:
                due = state[first, _NEXT_DUE]
                latest = state[last, _LAST_DUE]
                if first < last:  # which wins a tie
                    is_early = not _is_less(latest, weights[first], due, weights[last])
                else:
                    is_early = _is_less(due, weights[last], latest, weights[first])
            if taken == goal and not is_early:
                break
            s, change = (last, -1) if taken > goal else (first, 1)
            _move(state, streams, odd, s, state[s, _HEAD] + change)
            taken += change
        done = goal
        found[number, 0] = first
        found[number, 1] = state[first, _HEAD]
        found[number, 2] = 0
        for s in range(count):
            found[number, 2] += state[s, _TARGETS]
    return found
