"""A stream: the endless rows of the pool or of one source with a share, pass after pass, each in a keyed order."""

import functools
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints, bounds, groups
from tokenloom.order.layout import Layout
from tokenloom.order.lengths import Parts
from tokenloom.order.shuffles import SHUFFLES

EMPTY = -1


@dataclass(frozen=True)
class Rows:
    """Rows as parallel arrays. `source` numbers the run's sources, and is EMPTY for a row that only tops a batch up."""

    source: Ints
    passes: Ints
    row: Ints
    length: Ints
    targets: Ints

    @classmethod
    def empty(cls, count: int) -> "Rows":
        return cls(np.full(count, EMPTY), *np.zeros((4, count), np.int64))

    @classmethod
    def join(cls, parts: "list[Rows]") -> "Rows":
        return (
            parts[0]
            if len(parts) == 1
            else cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        )

    @property
    def costs(self) -> Ints:
        """What each counts in shares of targets. Only a part of a long row can have no target, and it counts as one."""
        return np.maximum(self.targets, 1)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, at: Ints | slice) -> "Rows":
        return Rows(self.source[at], self.passes[at], self.row[at], self.length[at], self.targets[at])


class Stream:
    """Place k is row k % size of the order of pass k // size.

    Where the layouts are Parts, the shuffle orders their long rows, and the parts of each follow one another.
    """

    def __init__(self, name: str, layouts: dict[int, Layout], seed: int, shuffle: bool | str, base: int = 0) -> None:
        """`name` is empty for the pool. `layouts` has each source's under its number in the run.

        `base` is added to the number of each row that it gives.
        """
        self.name = name
        self.layouts = list(layouts.values())
        self.sources = np.array(list(layouts))
        self.edges = bounds([layout.rows for layout in self.layouts])
        self.size = int(self.edges[-1])
        self.seq_len = self.layouts[0].setting.seq_len
        self.parts = self.layouts[0].parts if isinstance(self.layouts[0], Parts) else 1
        self._base = base
        self._long_edges = bounds(-(-np.diff(self.edges) // self.parts))
        self._lacking = -np.diff(self.edges) % self.parts
        """The parts that the last long row of each source lacks."""
        long = [layout.long if isinstance(layout, Parts) else layout for layout in self.layouts]
        self.shuffle = SHUFFLES[shuffle](name, int(self._long_edges[-1]), self.seq_len * self.parts, seed, long)

    def order(self, passes: Ints, places: Ints, inverse: bool = False) -> Ints:
        """The row, among those of all its sources, at each place of a pass. `inverse` gives the place of each row."""
        if self.parts == 1:
            return self.shuffle.order(passes, places, inverse)
        if inverse:
            longs, parts = self._long_rows(places)
            return self._first_places(passes, self.shuffle.order(passes, longs, True)) + parts
        longs, parts = self._long_places(passes, places)
        longs = self.shuffle.order(passes, longs)
        members = np.searchsorted(self._long_edges, longs, "right") - 1
        return self.edges[members] + (longs - self._long_edges[members]) * self.parts + parts

    def _long_rows(self, rows: Ints) -> tuple[Ints, Ints]:
        """For some rows of all its sources: the long row that the shuffle orders, and which part of it each is."""
        members = np.searchsorted(self.edges, rows, "right") - 1
        longs, parts = np.divmod(rows - self.edges[members], self.parts)
        return self._long_edges[members] + longs, parts

    def _short_rows(self, passes: Ints) -> tuple[Ints, Ints, Ints]:
        """Lays the distinct passes end to end, and finds the last long row of each source in each of them.

        Returns each pass's number among those, the places of the long rows, and the parts lacking before each.
        """
        numbers, nth = np.unique(passes, return_inverse=True)
        count = len(self.layouts)
        places = self.shuffle.order(np.repeat(numbers, count), np.tile(self._long_edges[1:] - 1, len(numbers)), True)
        places = places + np.repeat(np.arange(len(numbers)), count) * self._long_edges[-1]
        order = np.argsort(places)
        return nth, places[order], bounds(np.tile(self._lacking, len(numbers))[order])

    def _first_places(self, passes: Ints, longs: Ints) -> Ints:
        """The place in its pass of the first part of the long row that comes after `longs` others."""
        nth, short, lacking = self._short_rows(passes)
        longs = longs + nth * self._long_edges[-1]
        return longs * self.parts - lacking[np.searchsorted(short, longs)] - nth * self.size

    def _long_places(self, passes: Ints, places: Ints) -> tuple[Ints, Ints]:
        """The inverse of `_first_places`, with the number of each part."""
        nth, short, lacking = self._short_rows(passes)
        places = places + nth * self.size
        ends = (short + 1) * self.parts - lacking[1:]
        longs, parts = np.divmod(places + lacking[np.searchsorted(ends, places, "right")], self.parts)
        return longs - nth * self._long_edges[-1], parts

    def first_place(self, number: int, long_rows: int) -> int:
        """The place in pass `number` that follows so many long rows."""
        if self.parts == 1 or not long_rows:
            return long_rows
        return int(self._first_places(np.array([number]), np.array([long_rows]))[0])

    def progress(self, place: int) -> tuple[int, int]:
        """How many long rows of its pass come before this place, and how many inputs of the next."""
        number, inside = divmod(place, self.size)
        longs, parts = self._long_places(np.array([number]), np.array([inside]))
        return int(longs[0]), int(parts[0]) * self.seq_len

    def addresses(self, rows: Rows) -> Ints:
        """The address of each of these rows of the stream, by which `assign: nearby` sorts a step."""
        members = np.searchsorted(self.sources, rows.source)
        own = rows.row - self._base
        past_end = own - np.diff(self.edges)[members]  # see `Parts.end_of`
        own = np.where(past_end < 0, own, past_end // self.seq_len)
        return self.shuffle.addresses(rows.passes, self._long_edges[members] + own // self.parts)

    def rows(self, start: int, stop: int, shuffled: bool = True) -> Rows:
        """The rows at places start:stop, with their lengths and targets."""
        return self.rows_at(np.arange(start, stop), shuffled)

    def rows_at(self, places: Ints, shuffled: bool = True) -> Rows:
        passes = places // self.size
        rows = places - passes * self.size  # several times as fast as numpy's remainder
        if shuffled:
            rows = self.order(passes, rows)
        if len(self.layouts) == 1:
            measures = self.layouts[0].measure(passes, rows)
            return Rows(np.full(len(rows), self.sources[0]), passes, rows + self._base, *measures)
        members = np.searchsorted(self.edges, rows, "right") - 1
        rows = rows - self.edges[members]
        lengths, targets = np.empty_like(rows), np.empty_like(rows)
        for member, at in groups(members):
            lengths[at], targets[at] = self.layouts[member].measure(passes[at], rows[at])
        return Rows(self.sources[members], passes, rows + self._base, lengths, targets)

    @functools.cached_property
    def usual_targets(self) -> int | None:
        """Where all rows but the last of each source have the same number of targets, that number."""
        found = {layout.even and layout.even[0] for layout in self.layouts}
        return found.pop() if len(found) == 1 else None

    def odd_rows(self, start: int, stop: int) -> tuple[int, Ints, Ints]:
        """The usual targets of a row, and the places from `start` and the targets of the rows that may have others."""
        if self.usual_targets is None:
            return 1, np.arange(stop - start), self.rows(start, stop).targets
        numbers = np.arange(start // self.size, (stop - 1) // self.size + 1)
        passes = np.repeat(numbers, len(self.layouts))
        places = passes * self.size + self.order(passes, np.tile(self.edges[1:] - 1, len(numbers)), inverse=True)
        places = np.sort(places[(start <= places) & (places < stop)])
        return self.usual_targets, places - start, self.rows_at(places).targets if len(places) else places

    def most_odd_rows(self, count: int) -> int:
        """The most rows that `odd_rows` lists for so many consecutive places."""
        return count if self.usual_targets is None else min(count, (count // self.size + 2) * len(self.layouts))

    def end_of(self, place: int, served: int) -> Rows:
        """The row at a place, without its first `served` inputs."""
        whole = self.rows(place, place + 1)
        layout = self.layouts[self._member(whole.source[0])]
        assert isinstance(layout, Parts)
        row = np.array([layout.end_of(int(whole.row[0]) - self._base, served)])
        return Rows(whole.source, whole.passes, row + self._base, *layout.measure(whole.passes, row))

    def places_holding(self, source: int, number: int, start: int, stop: int) -> Ints:
        """The places of the rows of pass `number` with an input among a source's positions start:stop."""
        rows = self.layouts[self._member(source)].rows_holding(number, start, stop) if source in self.sources else None
        if rows is None or not len(rows):
            return np.zeros(0, np.int64)
        return self.places_of(source, number, rows)

    def places_of(self, source: int, number: int, rows: Ints) -> Ints:
        """The places at which pass `number` serves these rows of a source: the inverse of the shuffle."""
        rows = rows + self.edges[self._member(source)]
        return number * self.size + self.order(np.full(len(rows), number), rows, inverse=True)

    def holds(self, row: Rows, start: int, stop: int) -> bool:
        """Whether one row has an input among its source's positions start:stop."""
        spans = self.layouts[self._member(row.source[0])].spans(row.passes, row.row - self._base)
        return bool(((spans.start < stop) & (spans.start + spans.count > start)).any())

    def _member(self, source: int) -> int:
        return int(np.searchsorted(self.sources, source))
