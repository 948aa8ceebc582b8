"""The running total of a stream's targets, at any place, without going through the rows before it."""

import bisect
from typing import Protocol

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.order.layout import Cached, CachedArray
from tokenloom.order.stream import Stream

# Sparse totals are kept for every _STRIDE rows, in laps of whole passes that have at least _LAP rows. Where rows have
# many spans, both are smaller.
_STRIDE, _LAP = 256, 1 << 16


class Totals(Protocol):
    def before(self, place: int) -> int:
        """The cost of the rows before this place."""

    def find(self, total: int) -> tuple[int, int, int]:
        """The last place with at most this cost before it: the place, that cost, and its own."""


class RowTotals:
    """For `share_of: rows`, where each costs 1."""

    def before(self, place: int) -> int:
        return place

    def find(self, total: int) -> tuple[int, int, int]:
        return total, total, 1


class EvenTotals:
    """Where all rows cost the same but the last of each member, whose places the inverse permutation gives."""

    def __init__(self, stream: Stream) -> None:
        evens = np.array([layout.even for layout in stream.layouts])
        self._stream, self._cost, self._short = stream, int(evens[0, 0]), evens[:, 0] - evens[:, 1]
        self._per_pass = stream.size * self._cost - int(self._short.sum())
        self._last: tuple[int, list[int], list[int], list[int]] | None = None

    def _exceptions(self, number: int) -> tuple[list[int], list[int], list[int]]:
        """In this pass: the places of the short rows, what is missing before each, and the total before each."""
        if self._last is None or self._last[0] != number:
            rows = self._stream.edges[1:] - 1
            places = self._stream.order(np.full(len(rows), number), rows, inverse=True)
            order = np.argsort(places)
            places, missing = places[order], bounds(self._short[order])
            self._last = number, places.tolist(), missing.tolist(), (places * self._cost - missing[:-1]).tolist()
        return self._last[1:]

    def before(self, place: int) -> int:
        number, inside = divmod(place, self._stream.size)
        if not inside:
            return number * self._per_pass
        places, missing, _ = self._exceptions(number)
        return number * self._per_pass + inside * self._cost - missing[bisect.bisect_left(places, inside)]

    def find(self, total: int) -> tuple[int, int, int]:
        number, rest = divmod(total, self._per_pass)
        places, missing, totals = self._exceptions(number)
        passed = bisect.bisect_right(totals, rest)
        inside = (rest + missing[passed]) // self._cost
        if passed:
            inside = max(inside, places[passed - 1])
        place = number * self._stream.size + inside
        before = self.before(place)
        return place, before, self.before(place + 1) - before


class SparseTotals:
    """Sums earlier laps in stored order, which is fast, and keeps sparse totals only for the lap in question."""

    def __init__(self, stream: Stream, cached: Cached) -> None:
        self._stream, self._steady = stream, all(layout.steady for layout in stream.layouts)
        at_once = min(layout.rows_at_once for layout in stream.layouts)
        self._stride = min(_STRIDE, max(1, at_once // 32))
        self._chunk = min(_LAP, at_once) // self._stride * self._stride
        self._size = -(-self._chunk // stream.size) * stream.size
        # Small streams are summed again faster than a file is opened.
        worth_keeping = stream.size >= min(_LAP, 8 * at_once)
        self._cached: Cached = cached if worth_keeping else lambda _, build: build(np.empty)
        self._laps = [0]
        self._per_pass = 0
        self._last: tuple[int, CachedArray] | None = None

    def _sums(self, start: int, stop: int, shuffled: bool) -> Ints:
        """The targets in each stride."""
        sums = []
        for first in range(start, stop, self._chunk):
            targets = self._stream.rows(first, min(stop, first + self._chunk), shuffled).targets
            sums.append(np.add.reduceat(targets, np.arange(0, len(targets), self._stride)))
        return np.concatenate(sums)

    def _total(self, start: int, stop: int) -> int:
        found = self._cached(["total", start], lambda _: {"total": self._sums(start, stop, False).sum(keepdims=True)})
        return int(found["total"][0])

    def _steady_pass(self) -> int:
        self._per_pass = self._per_pass or self._total(0, self._stream.size)
        return self._per_pass

    def _before_lap(self, lap: int) -> int:
        if self._steady and lap:
            return lap * (self._size // self._stream.size) * self._steady_pass()
        while len(self._laps) <= lap:
            start = (len(self._laps) - 1) * self._size
            self._laps.append(self._laps[-1] + self._total(start, start + self._size))
        return self._laps[lap]

    def _sparse(self, lap: int) -> CachedArray:
        if self._last is None or self._last[0] != lap:
            start = lap * self._size
            found = self._cached(
                ["sparse", start, self._stride],
                lambda _: {"sparse": bounds(self._sums(start, start + self._size, True))},
            )
            self._last = lap, found["sparse"]
        return self._last[1]

    def before(self, place: int) -> int:
        if self._steady and place and place % self._stream.size == 0:
            return place // self._stream.size * self._steady_pass()
        lap, inside = divmod(place, self._size)
        total = self._before_lap(lap) + (
            int(self._sparse(lap)[inside // self._stride]) if inside >= self._stride else 0
        )
        rest = inside % self._stride
        return total + (int(self._stream.rows(place - rest, place).targets.sum()) if rest else 0)

    def find(self, total: int) -> tuple[int, int, int]:
        if self._steady:
            lap = total // self._before_lap(1)
        else:
            while self._laps[-1] <= total:
                self._before_lap(len(self._laps))
            lap = bisect.bisect_right(self._laps, total) - 1
        sparse, base = self._sparse(lap), self._before_lap(lap)
        stride = int(sparse.searchsorted(total - base, "right")) - 1
        start = lap * self._size + stride * self._stride
        totals = base + int(sparse[stride]) + bounds(self._stream.rows(start, start + self._stride).targets)
        at = int(np.searchsorted(totals, total, "right")) - 1
        return start + at, int(totals[at]), int(totals[at + 1] - totals[at])


def make_totals(stream: Stream, share_of: str, cached: Cached) -> Totals:
    if share_of == "rows":
        return RowTotals()
    costs = {layout.even and layout.even[0] for layout in stream.layouts}
    return EvenTotals(stream) if len(costs) == 1 and None not in costs else SparseTotals(stream, cached)
