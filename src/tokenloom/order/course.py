"""A stream's rows from some step on: what is left of a pass that a change has interrupted, and then whole passes.

A new `seq_len` cuts the rest of the pass anew. A source that joins the pool brings a rest of its own, and the rests
are interleaved so that they end together.
"""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.order.stream import Rows, Stream
from tokenloom.order.totals import Totals

_FEW_ROWS = 1 << 22
"""A seek among rows that differ first measures a whole pass. Up to this many, that stalls no step for long."""
Open = Callable[[tuple[str, ...]], tuple[Stream, Totals]]
"""Gives the stream of some sources at the course's length."""


@dataclass(frozen=True)
class Rest:
    """What is left of a pass over some sources, after `long_rows` of them and `inputs` of the next."""

    sources: tuple[str, ...]
    long_rows: int = 0
    inputs: int = 0


@dataclass(frozen=True)
class Start:
    """Where a course begins: with the `rests` of pass `number`, or at the start of that pass if there are none."""

    number: int = 0
    rests: tuple[Rest, ...] = ()


class Leg:
    """A stream's rows from a Rest's place on, which its own *index* counts from 0."""

    def __init__(self, open: Open, number: int, rest: Rest) -> None:
        self.sources = rest.sources
        self.stream, self._totals = open(rest.sources)
        whole, self.served = divmod(rest.inputs, self.stream.seq_len)
        """`served` inputs of its first row were served at a shorter length."""
        self.first = number * self.stream.size + self.stream.first_place(number, rest.long_rows) + whole
        self.left = (number + 1) * self.stream.size - self.first
        """Its rows up to the end of that pass."""
        self._base = self._totals.before(self.first) if self.first else 0
        self._short_by = 0
        if self.served:
            cost = self._totals.before(self.first + 1) - self._base
            self._short_by = cost - self._totals.cost_of(self.rows(0, 1))

    def rows(self, start: int, stop: int) -> Rows:
        if start or not self.served:
            return self.stream.rows(self.first + start, self.first + stop)
        return Rows.join([self.stream.end_of(self.first, self.served), self.rows(1, stop)])

    def before(self, index: int) -> int:
        """The cost of the rows before this one."""
        return self._totals.before(self.first + index) - self._base - self._short_by if index else 0

    def find(self, total: int) -> tuple[int, int, int]:
        """As `Totals.find`."""
        if self.served and total < (cost := self.before(1)):
            return 0, 0, cost
        skipped = self._base + self._short_by
        place, before, cost = self._totals.find(total + skipped)
        return place - self.first, before - skipped, cost

    def rest(self, index: int) -> Rest:
        long_rows, inputs = self.stream.progress(self.first + index)
        return Rest(self.sources, long_rows, inputs + (0 if index else self.served))

    def holding(self, source: int, start: int, stop: int, begin: int) -> Iterator[int]:
        """The indexes from `begin` on, in order, of the rows with an input among a source's positions start:stop."""
        stream = self.stream
        for number in itertools.count((self.first + begin) // stream.size):
            indexes = np.sort(stream.places_holding(source, number, start, stop)) - self.first
            if not len(indexes):  # what one pass leaves out, all do
                return
            for index in indexes[indexes >= begin].tolist():
                if index or not self.served or stream.holds(self.rows(0, 1), start, stop):
                    yield index


class Course:
    """Place k is row k of the interleaved rests, and after those of the whole passes over all the `sources`."""

    def __init__(self, open: Open, sources: tuple[str, ...], start: Start) -> None:
        self.sources = sources
        self.start = start
        self._legs = [Leg(open, start.number, rest) for rest in start.rests]
        self._number = start.number + bool(start.rests)
        self._tail = Leg(open, self._number, Rest(sources))
        self.stream = self._tail.stream
        self._ends = list(itertools.accumulate(leg.left for leg in self._legs))
        self._head = sum(leg.left for leg in self._legs)
        self._head_cost = sum(leg.before(leg.left) for leg in self._legs)

    def _taken(self, place: int) -> list[int]:
        """How many of the first rows each rest gives. Each is spread evenly among all that come before it."""
        place = min(place, self._head)
        taken = []
        for leg, size in zip(reversed(self._legs), reversed(self._ends), strict=True):
            taken.append((2 * place * leg.left + size) // (2 * size))
            place -= taken[-1]
        return taken[::-1]

    def legs(self, start: int, stop: int) -> Iterator[tuple[Leg, int, int]]:
        """Places start:stop as indexes of legs."""
        tail = max(0, start - self._head), max(0, stop - self._head)
        found = [*zip(self._legs, self._taken(start), self._taken(stop), strict=True), (self._tail, *tail)]
        return (one for one in found if one[1] < one[2])

    def rows(self, start: int, stop: int) -> Rows:
        if start >= self._head or start == stop:
            first = max(0, start - self._head)
            return self._tail.rows(first, first + stop - start)
        joined = Rows.join([leg.rows(low, high) for leg, low, high in self.legs(start, stop)])
        owners = np.full(stop - start, len(self._legs))
        # From the last rest to the first, each takes its places among those that are still open.
        open_places = np.arange(min(stop, self._head) - start)
        for number in reversed(range(len(self._legs))):
            left = self._legs[number].left
            size = self._ends[number]
            earlier, remainder = divmod(2 * start * left + size, 2 * size)
            is_own: Array = np.diff((remainder + 2 * left * np.arange(len(open_places) + 1)) // (2 * size)) > 0
            owners[open_places[is_own]] = number
            open_places = open_places[~is_own]
            start -= earlier
        order: Ints = np.empty_like(owners)
        order[np.argsort(owners, kind="stable")] = np.arange(len(owners))
        return joined[order]

    def before(self, place: int) -> int:
        """The cost of the rows before this place."""
        if place >= self._head:
            return self._head_cost + self._tail.before(place - self._head)
        return sum(leg.before(count) for leg, count in zip(self._legs, self._taken(place), strict=True))

    def find(self, total: int) -> tuple[int, int, int]:
        """As `Totals.find`."""
        if total >= self._head_cost:
            index, before, cost = self._tail.find(total - self._head_cost)
            return self._head + index, self._head_cost + before, cost
        if len(self._legs) == 1:
            return self._legs[0].find(total)
        # The rests are spread evenly, so widen a window around the proportional place until it holds the total.
        guess = total * self._head // self._head_cost
        reach = 2
        while not self.before(max(0, guess - reach)) <= total < self.before(min(self._head, guess + reach)):
            reach *= 16
        low = max(0, guess - reach)
        place = bisect.bisect_right(range(self._head), total, low, min(self._head, guess + reach), key=self.before) - 1
        before = self.before(place)
        return place, before, self.before(place + 1) - before

    def addresses(self, rows: Rows) -> Ints:
        """The address of each of its rows, in the shuffle that has served it."""
        addresses = self.stream.addresses(rows)
        for leg in self._legs:
            at = np.flatnonzero((rows.passes == self.start.number) & np.isin(rows.source, leg.stream.sources))
            addresses[at] = leg.stream.addresses(rows[at])
        return addresses

    def allows_leaps(self, place: int) -> bool:
        """Whether the rows from this place on are consecutive ones of a stream, in which a seek is cheap."""
        is_plain = place >= self._head or (len(self._legs) == 1 and bool(place or not self._legs[0].served))
        return is_plain and (self.stream.usual_targets is not None or self.stream.size <= _FEW_ROWS)

    def pass_at(self, place: int) -> int:
        """The number of the pass that has this place."""
        return self.start.number if place < self._head else self._number + (place - self._head) // self.stream.size

    def end_of_pass(self, number: int) -> int:
        """The place after its last row."""
        return self._head + (number + 1 - self._number) * self.stream.size

    def start_at(self, place: int) -> Start:
        """The Start of a course that goes on from this place."""
        if place < self._head:
            taken = zip(self._legs, self._taken(place), strict=True)
            return Start(self.start.number, tuple(leg.rest(count) for leg, count in taken if count < leg.left))
        is_inside = (place - self._head) % self.stream.size > 0
        return Start(self.pass_at(place), (self._tail.rest(place - self._head),) if is_inside else ())

    def holding(self, source: int, start: int, stop: int, begin: int) -> Iterator[int]:
        """The places from `begin` on, in order, of the rows with an input among a source's positions start:stop."""

        def of_rest(number: int, first: int) -> Iterator[int]:
            leg = self._legs[number]
            for index in itertools.takewhile(leg.left.__gt__, leg.holding(source, start, stop, first)):
                yield bisect.bisect_right(range(self._head), index, key=lambda place: self._taken(place)[number]) - 1

        yield from heapq.merge(*(of_rest(number, first) for number, first in enumerate(self._taken(begin))))
        for index in self._tail.holding(source, start, stop, max(0, begin - self._head)):
            yield self._head + index
