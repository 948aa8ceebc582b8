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

from tokenloom.arrays import Array, Ints, bounds, groups
from tokenloom.order import due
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
        self._sought: dict[int, list[int]] = {}
        """Each active stream's place at the last few rows that `places` was asked for."""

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

    @functools.cached_property
    def _weights(self) -> Array:
        """A row's due time is a whole number over its stream's weight."""
        return np.array([s * int(m) for s, m in zip(self._shares, self._scales, strict=True)], np.uint64)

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
            if row not in self._sought:
                self._sought = dict([*self._sought.items()][-2:]) | {row: self._seek(row)[0].tolist()}
            for number, place in zip(self._active, self._sought[row], strict=True):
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

    def rows_to_measure(self, start: int, stop: int) -> int | None:
        """How many of rows start:stop `some_rows` would look at, besides those wanted. None if it cannot leap."""
        courses = [self.origin.courses[number] for number in self._active]
        firsts = self._active_places(start)
        if not all(course.allows_leaps(first) for course, first in zip(courses, firsts, strict=True)):
            return None
        total = 0
        for course, first, end in zip(courses, firsts, self._active_places(stop), strict=True):
            if len(list(course.legs(first, end))) > 1:
                return None
            total += course.stream.most_odd_rows(end - first)
        return total

    def some_rows(self, start: int, stop: int, wanted: Ints, edges: Ints) -> tuple[Rows, Ints]:
        """The `wanted` ones of rows start:stop, and the targets of all rows between each two `edges`.

        Both rise, and count from `start`. The work does not grow with the other rows, where those are alike.
        """
        # 1. Describe each stream's rows by their usual cost and those that differ from it.
        table = np.zeros((len(self._active), 8), np.int64)
        table[:, due.SCALE] = self._scales
        table[:, due.FRACTION] = self._fractions
        legs = {}
        odd = [np.zeros((0, 3), np.int64)]
        for at, (first, end) in enumerate(zip(self._active_places(start), self._active_places(stop), strict=True)):
            course = self.origin.courses[self._active[at]]
            if len(self._active) > 1:
                table[at, due.SPENT] = course.before(first) - self._costs_at_zero[at]
            for leg, low, high in course.legs(first, end):
                legs[at] = leg.stream, leg.first + low
                usual, places, targets = leg.stream.odd_rows(leg.first + low, leg.first + high)
                costs = np.ones_like(targets) if self._by_rows else np.maximum(targets, 1)
                odd.append(np.column_stack([places, costs, targets]))
                table[at, : due.SPENT] = high - low, 1 if self._by_rows else usual, usual, 0, len(places)
        ends = bounds(table[:, due.END_ODD])
        table[:, due.FIRST_ODD] = ends[:-1]
        table[:, due.END_ODD] = ends[1:]
        odd_rows = np.concatenate(odd)
        # 2. Find the wanted rows' places in their streams, and look those up.
        streams, places, _ = due.leap(wanted, table, odd_rows, self._weights).T
        found = Rows.empty(len(wanted))
        for at, own in groups(streams):
            stream, first = legs[at]
            for whole, part in zip(
                vars(found).values(), vars(stream.rows_at(first + places[own])).values(), strict=True
            ):
                whole[own] = part
        return found, np.diff(due.leap(edges, table, odd_rows, self._weights)[:, 2])

    def _active_places(self, row: int) -> list[int]:
        places = self.places(row)
        return [places[number] for number in self._active]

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
            time_due = (scale * (before - base) + int(self._fractions[at]) * cost) * time.denominator
            # That row is due before the time, or exactly then and its stream wins the tie.
            if time_due < amount * scale or (time_due == amount * scale and at < ties):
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
            picks = due.merge(costs, heads, edges[1:], spent, self._scales, self._fractions, self._weights, count)
            # 3. Move each stream past the rows that were picked.
            places += heads - edges[:-1]
            if len(picks) >= 8:
                self._rates = (heads - edges[:-1]) / len(picks)
            parts.append(offered[picks])
            count -= len(picks)
        return Rows.join(parts)
