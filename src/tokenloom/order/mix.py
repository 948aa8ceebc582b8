"""Merges streams by the time at which each row is due, in exact integers.

A row is due at (its stream's cost so far + a fraction of its own - what the stream is owed) / share. The fraction is a
half; among m streams of equal share, number j has (2j + 1) / 2m. Ties go to the earlier stream.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.compiled import kernel
from tokenloom.order.course import Course
from tokenloom.order.stream import Rows

# A seek ends by merging forward at most this many rows, plus two for each stream.
_NEAR = 256


@dataclass(frozen=True)
class Origin:
    """Where every stream stands when a mix begins."""

    courses: dict[int, Course]
    """By the number of the stream."""
    places: list[int]
    owed: list[Fraction]
    """The cost by which each has fallen short of its shares so far. Negative for one that is ahead."""


class Mix:
    """Interleaves the streams' rows by one set of shares, and seeks to any row without going through those before.

    A *row* counts the rows of this mix from 0, a *place* counts those of one stream, and a row's *cost* is its number
    of targets, or 1. Time starts at 0 with the streams at their Origin.
    """

    def __init__(self, shares: list[int], by_rows: bool, origin: Callable[[], Origin], previous: "Mix | None") -> None:
        """`shares` are whole numbers in proportion, 0 for a stream that is not served.

        `by_rows` makes every row cost 1. `origin` is called once, when it is first needed, and may then seek in
        the `previous` mix.
        """
        self._by_rows = by_rows
        self._make_origin = origin
        self._previous = previous
        self._active = [number for number, share in enumerate(shares) if share]
        self._shares = [shares[number] // math.gcd(*shares) for number in self._active]
        # The fraction of its own cost at which a stream's row is due is _fractions / _scales.
        self._scales = np.array([2 * self._shares.count(share) for share in self._shares])
        self._fractions = np.array([2 * self._shares[:at].count(share) + 1 for at, share in enumerate(self._shares)])
        self._rates = np.array([share / sum(self._shares) for share in self._shares])
        """The part of recent rows that each stream gave. Only decides how far to look ahead."""
        self._cursor: tuple[int, Ints, Ints] | None = None
        """Where the last call of `rows` ended: the row, and each active stream's place and cost."""
        self._sought: tuple[int, list[int]] = 0, []
        """The row that `places` was last asked for, and each active stream's place there."""

    @functools.cached_property
    def origin(self) -> Origin:
        waiting = []
        mix = self._previous
        while mix is not None and "origin" not in vars(mix):
            waiting.append(mix)
            mix = mix._previous
        for mix in reversed(waiting):  # the oldest first, so that many phases do not nest many calls
            mix.places(0)
        return self._make_origin()

    @functools.cached_property
    def _credits(self) -> list[int]:
        """What each active stream is owed, to the nearest whole cost."""
        return [math.floor(self.origin.owed[number] + Fraction(1, 2)) for number in self._active]

    @functools.cached_property
    def _costs_before(self) -> list[int]:
        """The cost of the rows that each active stream gave before this mix."""
        return [self.origin.courses[number].before(self.origin.places[number]) for number in self._active]

    @functools.cached_property
    def _costs_at_zero(self) -> list[int]:
        """The cost that each active stream has at time 0."""
        return [floor + credit for floor, credit in zip(self._costs_before, self._credits, strict=True)]

    def owed(self, row: int) -> list[Fraction]:
        """What every stream is owed after this many rows."""
        owed = list(self.origin.owed)
        if len(self._active) > 1:
            places = self.places(row)
            costs = [
                self.origin.courses[n].before(places[n]) - floor
                for n, floor in zip(self._active, self._costs_before, strict=True)
            ]
            for number, share, cost in zip(self._active, self._shares, costs, strict=True):
                owed[number] += Fraction(share * sum(costs), sum(self._shares)) - cost
        return owed

    def places(self, row: int) -> list[int]:
        """Where every stream stands after this many rows."""
        places = list(self.origin.places)
        if len(self._active) == 1:
            places[self._active[0]] += row
        elif row:
            if self._sought[0] != row:
                self._sought = row, self._seek(row)[0].tolist()
            for number, place in zip(self._active, self._sought[1], strict=True):
                places[number] = place
        return places

    def rows(self, start: int, stop: int) -> Rows:
        """Rows start:stop of the mix."""
        if len(self._active) == 1:
            origin = self.origin.places[self._active[0]]
            return self.origin.courses[self._active[0]].rows(origin + start, origin + stop)
        places, spent = self._seek(start)
        rows = self._advance(places, spent, stop - start)
        self._cursor = stop, places, spent
        return rows

    def rows_before_pass(self, stream: int, number: int) -> int:
        """How many rows are due before the time at which this stream has finished so many passes."""
        place = self.origin.courses[stream].end_of_pass(number - 1)
        if len(self._active) == 1:
            return place - self.origin.places[stream]
        at = self._active.index(stream)
        return self._due_before(
            Fraction(self.origin.courses[stream].before(place) - self._costs_at_zero[at], self._shares[at])
        )[0]

    def row_of(self, stream: int, place: int) -> int | None:
        """The row at which this place of a stream is served, were the phase endless. None if it never is."""
        if stream not in self._active or place < self.origin.places[stream]:
            return None
        if len(self._active) == 1:
            return place - self.origin.places[stream]
        at = self._active.index(stream)
        course = self.origin.courses[stream]
        before = course.before(place)
        own = Fraction(int(self._fractions[at]), int(self._scales[at])) * (course.before(place + 1) - before)
        return self._due_before((before - self._costs_at_zero[at] + own) / self._shares[at], ties=at)[0]

    def _due_before(self, time: Fraction, ties: int = 0) -> tuple[int, Ints, Ints]:
        """The rows due before this time: how many, and each stream's place and cost after them.

        The first `ties` streams also count a row that is due exactly then.
        """
        places = []
        spent = []
        for at, number in enumerate(self._active):
            amount = time.numerator * self._shares[at]
            base = self._costs_at_zero[at]
            scale = int(self._scales[at])
            place, before, cost = self.origin.courses[number].find(
                max(self._costs_before[at], base + amount // time.denominator)
            )
            due = (scale * (before - base) + int(self._fractions[at]) * cost) * time.denominator
            # That row is due before the time, or exactly then and its stream wins the tie.
            if due < amount * scale or (due == amount * scale and at < ties):
                place += 1
                before += cost
            places.append(place)
            spent.append(before - base)
        return sum(places) - sum(self.origin.places[n] for n in self._active), np.array(places), np.array(spent)

    def _seek(self, row: int) -> tuple[Ints, Ints]:
        """Each active stream's place and cost after this many rows.

        Searches for a time by which a little fewer rows are due, and merges forward from there.
        """
        near = _NEAR + 2 * len(self._active)
        if self._cursor is not None and 0 <= row - self._cursor[0] <= near:
            # The usual case: reading goes on where it stopped.
            done = self._cursor[0]
            places = self._cursor[1].copy()
            spent = self._cursor[2].copy()
        else:
            places = np.array([self.origin.places[number] for number in self._active])
            done = 0
            spent = -np.array(self._credits)
            # `done` rows are due before the time `early`. `late` is a time by which too many are, and their number.
            early = Fraction(0)
            late = None
            goal = row - near // 2
            # The first guess is far too early, so that no totals are summed beyond those that the seek needs.
            time = Fraction(max(near, goal // 64), sum(self._shares))
            guesses = 0
            # 1. Rows that are owed are due before time 0, so the time that is sought may be negative.
            if row > near and max(self._credits) > 0:
                count, *state = self._due_before(early)
                if count <= row:
                    done = count
                    places, spent = state
                else:
                    late = early, count
                    early = -max(map(Fraction, self._credits, self._shares))
                    time = early / 2
            # 2. Extrapolate until a time is too late, and then interpolate. Every fourth guess bisects instead.
            while row - done > near:
                count, *state = self._due_before(time)
                if count <= row:
                    early = time
                    done = count
                    places, spent = state
                else:
                    late = time, count
                if late is None:
                    time = early * (Fraction(goal, done) if done > near else 8)
                else:
                    guesses += 1
                    part = Fraction(goal - done, late[1] - done) if guesses % 4 else Fraction(1, 2)
                    time = early + (late[0] - early) * part
        # 3. Merge the remaining rows one by one.
        if row > done:
            self._advance(places, spent, row - done)
        return places, spent

    def _advance(self, places: Ints, spent: Ints, count: int) -> Rows:
        """Merges the next `count` rows, and moves `places` and `spent` past them."""
        weights = np.array([s * int(m) for s, m in zip(self._shares, self._scales, strict=True)], np.uint64)
        parts = []
        while count:
            # 1. Ask each stream for a little more than its recent part of the rows.
            ahead = np.minimum(count, (self._rates * count * 1.05).astype(np.int64) + 8)
            streams = zip(self._active, places.tolist(), ahead.tolist(), strict=True)
            offered = Rows.join([self.origin.courses[number].rows(place, place + n) for number, place, n in streams])
            costs = np.ones(len(offered), np.int64) if self._by_rows else offered.costs
            # 2. Merge them until there are enough, or one stream's rows run out.
            edges = bounds(ahead)
            heads = edges[:-1].copy()
            picks = _merge(costs, heads, edges[1:], spent, self._scales, self._fractions, weights, count)
            # 3. Move each stream past the rows that were picked.
            places += heads - edges[:-1]
            if len(picks) >= 8:
                self._rates = (heads - edges[:-1]) / len(picks)
            parts.append(offered[picks])
            count -= len(picks)
        return Rows.join(parts)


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
def _merge(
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
