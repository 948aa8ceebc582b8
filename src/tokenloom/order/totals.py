"""Prefix sums of the costs of a stream's rows, so that a mix can seek without going through the rows before.

A row's cost is its number of targets, or 1 with `share_of: rows`.
"""

import bisect
from abc import ABC, abstractmethod

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.order.layout import Cached, CachedArray
from tokenloom.order.stream import Rows, Stream

# Sparse totals are kept for every _STRIDE rows, in laps of whole passes that have at least _LAP rows. Where rows have
# many spans, both are smaller.
_STRIDE = 256
_LAP = 1 << 16


class Totals(ABC):
    """The prefix sums of one stream, and their inverse."""

    @abstractmethod
    def before(self, place: int) -> int:
        """The cost of the rows before this place."""

    @abstractmethod
    def find(self, total: int) -> tuple[int, int, int]:
        """The last place whose earlier rows cost at most `total`: that place, their cost, and its own row's."""

    def cost_of(self, rows: Rows) -> int:
        return int(rows.costs.sum())


class RowTotals(Totals):
    """Totals for `share_of: rows`, where each row costs 1."""

    def before(self, place: int) -> int:
        return place

    def find(self, total: int) -> tuple[int, int, int]:
        return total, total, 1

    def cost_of(self, rows: Rows) -> int:
        return len(rows)


class EvenTotals(Totals):
    """Totals in closed form, for a stream in which all rows cost the same but the last of each source.

    The inverse permutation gives the places of those short rows.
    """

    def __init__(self, stream: Stream) -> None:
        evens = np.array([layout.even for layout in stream.layouts])
        self._stream = stream
        self._cost = int(evens[0, 0])
        self._shortfalls = evens[:, 0] - evens[:, 1]
        self._per_pass = stream.size * self._cost - int(self._shortfalls.sum())
        self._last: tuple[int, list[int], list[int], list[int]] | None = None

    def _short_rows(self, number: int) -> tuple[list[int], list[int], list[int]]:
        """Three lists about the short rows of pass `number`, in the order of their places.

        They have each one's place, the cost that the short rows before it lack, and the total cost before it.
        """
        if self._last is None or self._last[0] != number:
            rows = self._stream.edges[1:] - 1
            places = self._stream.order(np.full(len(rows), number), rows, inverse=True)
            order = np.argsort(places)
            places = places[order]
            missing = bounds(self._shortfalls[order])
            self._last = number, places.tolist(), missing.tolist(), (places * self._cost - missing[:-1]).tolist()
        return self._last[1:]

    def before(self, place: int) -> int:
        number, inside = divmod(place, self._stream.size)
        if not inside:
            return number * self._per_pass
        places, missing, _ = self._short_rows(number)
        return number * self._per_pass + inside * self._cost - missing[bisect.bisect_left(places, inside)]

    def find(self, total: int) -> tuple[int, int, int]:
        number, rest = divmod(total, self._per_pass)
        places, missing, totals = self._short_rows(number)
        passed = bisect.bisect_right(totals, rest)
        inside = (rest + missing[passed]) // self._cost
        if passed:
            inside = max(inside, places[passed - 1])
        place = number * self._stream.size + inside
        before = self.before(place)
        return place, before, self.before(place + 1) - before


class SparseTotals(Totals):
    """Totals for rows of any cost. The stream is divided into *laps* of whole passes, and those into strides.

    An earlier lap is only summed, in stored order, which is fast. The lap in question gets a prefix sum for each
    stride, and the rows within one stride are measured when they are asked for.
    """

    def __init__(self, stream: Stream, cached: Cached) -> None:
        self._stream = stream
        self._steady = all(layout.steady for layout in stream.layouts)
        at_once = min(layout.rows_at_once for layout in stream.layouts)
        self._stride = min(_STRIDE, max(1, at_once // 32))
        self._chunk = min(_LAP, at_once) // self._stride * self._stride
        self._lap_rows = -(-self._chunk // stream.size) * stream.size
        # Small streams are summed again faster than a file is opened.
        worth_keeping = stream.size >= min(_LAP, 8 * at_once)
        self._cached: Cached = cached if worth_keeping else lambda _, build: build(np.empty)
        self._laps = [0]
        """The total before each lap, as far as it has been needed."""
        self._per_pass = 0
        self._last: tuple[int, CachedArray] | None = None

    def _stride_sums(self, start: int, stop: int, shuffled: bool) -> Ints:
        """The number of targets in each stride of places start:stop."""
        sums = []
        for first in range(start, stop, self._chunk):
            targets = self._stream.rows(first, min(stop, first + self._chunk), shuffled).costs
            sums.append(np.add.reduceat(targets, np.arange(0, len(targets), self._stride)))
        return np.concatenate(sums)

    def _total(self, start: int, stop: int) -> int:
        """The number of targets in places start:stop, which are whole passes. Cached."""
        found = self._cached(
            ["total", start], lambda _: {"total": self._stride_sums(start, stop, False).sum(keepdims=True)}
        )
        return int(found["total"][0])

    def _targets_per_pass(self) -> int:
        """The number of targets in a pass, where that is the same for all."""
        self._per_pass = self._per_pass or self._total(0, self._stream.size)
        return self._per_pass

    def _before_lap(self, lap: int) -> int:
        if self._steady and lap:
            return lap * (self._lap_rows // self._stream.size) * self._targets_per_pass()
        while len(self._laps) <= lap:
            start = (len(self._laps) - 1) * self._lap_rows
            self._laps.append(self._laps[-1] + self._total(start, start + self._lap_rows))
        return self._laps[lap]

    def _stride_totals(self, lap: int) -> CachedArray:
        """The total before each stride of this lap, counted from the lap's start. Cached."""
        if self._last is None or self._last[0] != lap:
            start = lap * self._lap_rows
            found = self._cached(
                ["sparse", start, self._stride],
                lambda _: {"sparse": bounds(self._stride_sums(start, start + self._lap_rows, True))},
            )
            self._last = lap, found["sparse"]
        return self._last[1]

    def before(self, place: int) -> int:
        if self._steady and place and place % self._stream.size == 0:
            return place // self._stream.size * self._targets_per_pass()
        lap, inside = divmod(place, self._lap_rows)
        total = self._before_lap(lap)
        if inside >= self._stride:
            total += int(self._stride_totals(lap)[inside // self._stride])
        if rest := inside % self._stride:
            total += int(self._stream.rows(place - rest, place).costs.sum())
        return total

    def find(self, total: int) -> tuple[int, int, int]:
        # Find the lap, then the stride in it, then the row in that.
        if self._steady:
            lap = total // self._before_lap(1)
        else:
            while self._laps[-1] <= total:
                self._before_lap(len(self._laps))
            lap = bisect.bisect_right(self._laps, total) - 1
        sparse = self._stride_totals(lap)
        base = self._before_lap(lap)
        stride = int(sparse.searchsorted(total - base, "right")) - 1
        start = lap * self._lap_rows + stride * self._stride
        totals = base + int(sparse[stride]) + bounds(self._stream.rows(start, start + self._stride).costs)
        at = int(np.searchsorted(totals, total, "right")) - 1
        return start + at, int(totals[at]), int(totals[at + 1] - totals[at])


def make_totals(stream: Stream, share_of: str, cached: Cached) -> Totals:
    """The cheapest Totals that is exact for this stream."""
    if share_of == "rows":
        return RowTotals()
    return SparseTotals(stream, cached) if stream.usual_targets is None else EvenTotals(stream)
