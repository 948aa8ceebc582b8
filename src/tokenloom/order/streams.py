"""All the streams of a run, at each of its lengths, and how they pass from one mix to the next."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tokenloom.errors import TokenloomError
from tokenloom.order.course import Course, Rest, Start
from tokenloom.order.layout import Cached, Layout
from tokenloom.order.lengths import Parts, at_length, first_row
from tokenloom.order.mix import Mix, Origin
from tokenloom.order.schedule import POOL, Level, Stage
from tokenloom.order.stream import Stream
from tokenloom.order.timetable import Length
from tokenloom.order.totals import Totals, make_totals
from tokenloom.recipe import Recipe


@dataclass(frozen=True)
class Standing:
    """Where one stream stands between two steps: at a place of a course, and owed some cost."""

    sources: tuple[str, ...]
    start: Start
    place: int
    owed: Fraction


@dataclass(frozen=True, eq=False)
class Anchor:
    """Where the streams that have been served stand before a step. A run can go on from it without its past."""

    step: int
    standings: dict[str, Standing]


class Streams:
    """Numbers the streams, the pool first, and makes each Stream and each Mix once."""

    def __init__(
        self,
        recipe: Recipe,
        layouts: dict[str, Layout],
        lengths: list[Length],
        training: bool,
        cached: Callable[[Stream], Cached],
    ) -> None:
        self._recipe = recipe
        self._layouts = layouts
        self._lengths = lengths
        self._cached = cached
        self._seed = recipe.seed if training else 0
        self._numbers = {name: number for number, name in enumerate(layouts)}
        shared = [name for name in layouts if training and recipe.sources[name].share is not None]
        pool = tuple(name for name in layouts if name not in shared)
        self.members = ({POOL: pool} if pool else {}) | {name: (name,) for name in shared}
        """The sources of each stream, with those that join it later."""
        self._opened: dict[tuple[str, Length, tuple[str, ...]], tuple[Stream, Totals]] = {}
        self._mixes: weakref.WeakValueDictionary[object, Mix] = weakref.WeakValueDictionary()

    def layout(self, source: str, length: Length) -> Layout:
        return at_length(self._layouts[source], self._lengths.index(length))

    def open(self, name: str, length: Length, sources: tuple[str, ...]) -> tuple[Stream, Totals]:
        """The stream `name` over some of its sources."""
        if (name, length, sources) not in self._opened:
            number = self._lengths.index(length)
            layouts = {self._numbers[source]: self.layout(source, length) for source in sources}
            stream = Stream(name, layouts, self._seed, self._recipe.shuffle, first_row(number))
            totals = make_totals(stream, self._recipe.share_of, self._cached(stream))
            self._opened[name, length, sources] = stream, totals
        return self._opened[name, length, sources]

    def size_of(self, source: str) -> int:
        """The targets of a source's first pass, or with `share_of: rows` the positions, at the run's first length."""
        stream, totals = self.open(source if source in self.members else POOL, self._lengths[0], (source,))
        return totals.before(stream.size) * (stream.seq_len if self._recipe.share_of == "rows" else 1)

    def has_parts(self, source: str) -> bool:
        """Whether a source goes on with its pass at another length."""
        return isinstance(at_length(self._layouts[source], 0), Parts)

    def check_pool(self, before: Stage, stage: Stage) -> None:
        """The sources of the pool share one shuffle, so either all of them are served in parts, or none."""
        length = stage.length
        if length.max_seq_len == length.seq_len and (stage.restart or length == before.length):
            return
        others = [source for source in stage.pool if not self.has_parts(source)]
        if others and len(others) < len(stage.pool):
            raise TokenloomError(
                f'"{others[0]}" starts a new pass when seq_len changes, so it cannot be in one pool with sources of '
                "layout: concat, which go on. Give it share: auto, which keeps it in proportion. In a run under way, "
                "give the phase restart: true."
            )

    def first_mix(self, level: Level) -> Mix:
        return self._mix(level, None, (), lambda: self._fresh(level.stage))

    def next_mix(self, level: Level, before: Stage, previous: Mix, row: int, carries_over: bool) -> Mix:
        """The mix that takes the streams over after so many rows of the `previous` one, in the stage `before`."""

        def origin() -> Origin:
            owed = previous.owed(row) if carries_over else [Fraction(0)] * len(self.members)
            return self._going_on(Origin(previous.origin.courses, previous.places(row), owed), before, level)

        return self._mix(level, previous, (row, carries_over), origin)

    def anchored_mix(self, level: Level, before: Stage, anchor: Anchor, carries_over: bool) -> Mix:
        """The mix that takes the streams over where an anchor has them."""

        def origin() -> Origin:
            ended = self._fresh(before)
            for number, name in enumerate(self.members):
                if (standing := anchor.standings.get(name)) is None:
                    continue
                if standing.sources != self._sources(name, before):  # a pool at rest has lost some of its sources
                    continue
                ended.courses[number] = self._course(name, before, standing.start)
                ended.places[number] = standing.place
                ended.owed[number] = standing.owed if carries_over else Fraction(0)
            return self._going_on(ended, before, level)

        return self._mix(level, None, (anchor,), origin)

    def anchor(self, step: int, mix: Mix, row: int, served: set[str]) -> Anchor:
        """The anchor before a step, which comes after so many rows of a mix."""
        standings = {}
        for number, (name, place, owed) in enumerate(zip(self.members, mix.places(row), mix.owed(row), strict=True)):
            if name in served and (course := mix.origin.courses.get(number)) is not None:
                standings[name] = Standing(course.sources, course.start, place, owed)
        return Anchor(step, standings)

    def _mix(self, level: Level, previous: Mix | None, how: object, origin: Callable[[], Origin]) -> Mix:
        """An edit of the future keeps the earlier mixes, and so the seeks that they have made."""
        shares = [level.shares.get(name, 0) for name in self.members]
        key = previous, how, tuple(shares), level.stage.length, level.stage.pool, level.restarts
        if (mix := self._mixes.get(key)) is None:
            mix = self._mixes[key] = Mix(shares, self._recipe.share_of == "rows", origin, previous)
        return mix

    def _sources(self, name: str, stage: Stage) -> tuple[str, ...]:
        return stage.pool if name == POOL else (name,)

    def _course(self, name: str, stage: Stage, start: Start) -> Course:
        return Course(functools.partial(self.open, name, stage.length), self._sources(name, stage), start)

    def _fresh(self, stage: Stage) -> Origin:
        """Every stream at its start. A pool that has no source yet has no course."""
        named = enumerate(self.members)
        courses = {number: self._course(name, stage, Start()) for number, name in named if self._sources(name, stage)}
        return Origin(courses, [0] * len(self.members), [Fraction(0)] * len(self.members))

    def _going_on(self, ended: Origin, before: Stage, level: Level) -> Origin:
        """Gives a new course to each stream whose length or sources change."""
        stage = level.stage
        courses = dict(ended.courses)
        places = list(ended.places)
        for number, name in enumerate(self.members):
            sources = self._sources(name, stage)
            joined = tuple(source for source in sources if source not in self._sources(name, before))
            if not sources or not (joined or level.restarts or stage.length != before.length):
                continue
            start = courses[number].start_at(places[number]) if number in courses else Start()
            if level.restarts or (stage.length != before.length and not self.has_parts(sources[0])):
                start = Start(start.number + bool(start.rests))
            elif joined and start.rests:
                start = Start(start.number, (*start.rests, Rest(joined)))
            courses[number] = self._course(name, stage, start)
            places[number] = 0
        return Origin(courses, places, ended.owed)
