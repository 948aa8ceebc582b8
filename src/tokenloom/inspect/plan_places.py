"""Says which rows some steps hold, as ranges of the places of streams. Its work does not grow with the steps."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tokenloom.order.run import Run, Stretch
from tokenloom.order.stream import Rows, Stream


@dataclass(frozen=True)
class Places:
    """Places start:stop of a stream."""

    stream: Stream
    start: int
    stop: int

    def passes(self) -> tuple[range, list["Places"]]:
        """The numbers of its whole passes, and the rest, each part of which lies in one pass."""
        size = self.stream.size
        first = -(-self.start // size)
        last = self.stop // size
        if first > last:
            return range(0), [self]
        ends = [replace(self, stop=first * size), replace(self, start=last * size)]
        return range(first, last), [end for end in ends if end.start < end.stop]

    def chunks(self, size: int) -> Iterator[tuple[int, int]]:
        return ((first, min(first + size, self.stop)) for first in range(self.start, self.stop, size))


def rows_of_steps(run: Run, first: int, end: int) -> Iterator[Places | Rows]:
    """The rows of steps first:end, in no order. Places that follow one another in a stream come as one range."""
    # 1. `bucket` reorders the rows within a group, so a group of which only some steps are wanted is planned.
    low = min(end, run.group(first).stop) if run.group(first).start < first else first
    high = max(low, run.group(end - 1).start) if run.group(end - 1).stop > end else end
    for start, stop in ((first, low), (high, end)):
        if start < stop:
            yield run.whole_group(start).part(start, stop - start).rows
    # 2. The steps between those take consecutive rows of each mix.
    ranges: dict[Stream, Places] = {}
    for stretch, start, stop in rows_of_mixes(run, low, high):
        for part in rows_of_mix(stretch, start, min(stop, stretch.stop)):
            if isinstance(part, Rows):
                yield part
            elif (before := ranges.get(part.stream)) and before.stop == part.start:
                ranges[part.stream] = replace(before, stop=part.stop)
            else:
                yield from [before] if before else ()
                ranges[part.stream] = part
    yield from ranges.values()


def rows_of_mixes(run: Run, first: int, end: int) -> Iterator[tuple[Stretch, int, int]]:
    """Steps first:end as rows start:stop of mixes, each with its last stretch. Rows past its `stop` are empty."""
    stretches = run.stretches_of(first, end)
    if run.by_epochs:
        mixes = ([stretch] for stretch in stretches)
    else:  # the stairs of a batch size take consecutive rows of one mix
        mixes = (list(own) for _, own in itertools.groupby(stretches, lambda stretch: stretch.mix))
    for own in mixes:
        last = own[-1]
        stop = last.start + (min(end, last.end) - last.first) * last.batch_size
        yield last, own[0].row_at(max(first, own[0].first)), stop


def rows_of_mix(stretch: Stretch, start: int, stop: int) -> Iterator[Places | Rows]:
    """Rows start:stop of a stretch's mix. It keeps each stream's order, so two seeks say which they are."""
    if start >= stop:
        return
    mix = stretch.mix
    starts = mix.places(start)
    stops = mix.places(stop)
    for number, course in mix.origin.courses.items():
        for leg, low, high in course.legs(starts[number], stops[number]):
            if leg.served and not low:  # only the end of its first row is left
                yield leg.rows(0, 1)
                low = 1
            if low < high:
                yield Places(leg.stream, leg.first + low, leg.first + high)


def skipped_ranges(skips: Sequence[int], first: int, end: int) -> Iterator[tuple[int, int]]:
    """The runs of consecutive steps among the sorted `skips` that lie in first:end."""
    inside = skips[bisect.bisect_left(skips, first) : bisect.bisect_left(skips, end)]
    for _, consecutive in itertools.groupby(enumerate(inside), lambda pair: pair[1] - pair[0]):
        steps = [step for _, step in consecutive]
        yield steps[0], steps[-1] + 1
