"""The values of the key `assign`: which rank gets which of a step's rows. It never changes what the step holds."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError
from tokenloom.order import balance
from tokenloom.order.run import Run, Steps
from tokenloom.order.stream import EMPTY, Rows

Seating = Callable[[Run, Steps, int], Ints]
"""Given the number of ranks, the place in its step of each row of each rank, as an array of (steps, ranks, rows).

A rank that comes up short ends with -1.
"""


class Assignment:
    """Seats the rows of a run's steps on its ranks. Whatever needs to know which rank has a row asks here."""

    def __init__(self, run: Run, world_size: int, repeats: int = 1) -> None:
        """A rank has each of its rows `repeats` times, side by side."""
        self.world_size = world_size
        self.repeats = repeats
        self._run = run
        # Trainers put the predictions of all ranks back in order by interleaving them.
        name = (run.recipe.assign or run.streams[0].shuffle.default_assign) if run.training else "interleave"
        if name == "balanced" and not all(layout.measures_lengths for layout in run.layouts):
            raise TokenloomError(
                "assign: balanced evens out the tokens of text, chat, ids and pairs, and would have no effect on rows "
                "of this kind. Remove it, or set assign: interleave."
            )
        self._seating = SEATINGS[name]

    def rows_per_rank(self, batch_size: int) -> int:
        return -(-batch_size // self.world_size) * self.repeats

    def seats(self, steps: Steps) -> Ints:
        """For each step and rank, the place in the step of each of the rank's rows, or -1 for one that tops it up."""
        seats = self._seating(self._run, steps, self.world_size)
        return seats if self.repeats == 1 else seats.repeat(self.repeats, axis=2)

    def places(self, steps: Steps, step: int) -> Ints:
        """The `seats` of one of these steps, by rank."""
        return self.seats(steps.part(step, 1))[0]

    def seat(self, step: int, place: int) -> tuple[int, int]:
        """The inverse of `places`: the rank that has this place of a step, and its first row there."""
        if self._seating is _interleave:  # which needs no plan of the step
            return place % self.world_size, place // self.world_size * self.repeats
        rank, row = np.argwhere(self.places(self._run.plan(step, 0), step) == place)[0].tolist()
        return rank, row

    def fixed_places(self, batch_size: int, rank: int) -> Ints | None:
        """A rank's places, if they are the same in every step and none is empty."""
        if self._seating is not _interleave or batch_size % self.world_size:
            return None
        return np.arange(rank, batch_size, self.world_size).repeat(self.repeats)

    def rows_of(self, steps: Steps, rank: int) -> Rows:
        """A rank's rows of each step, one step after the other."""
        if self._seating is _interleave and self.world_size == 1 and self.repeats == 1:
            return steps.rows
        inside = self.seats(steps)[:, rank]
        starts = steps.batch_size * np.arange(len(steps.widths))
        places = np.where(inside < 0, -1, inside + starts[:, None])
        return Rows.join([steps.rows, Rows.empty(1)])[places.reshape(-1)]


def _interleave(run: Run, steps: Steps, ranks: int) -> Ints:
    """Rank r takes rows r, r + ranks and so on."""
    places = np.arange(-(-steps.batch_size // ranks) * ranks).reshape(-1, ranks).T
    return np.broadcast_to(np.where(places < steps.batch_size, places, -1), (len(steps.widths), *places.shape))


def _balanced(run: Run, steps: Steps, ranks: int) -> Ints:
    """Ranks take rows of about the same total cost, and so do their micro-batches."""
    return balance.deal(balance.row_costs(run.layouts, steps.rows).reshape(-1, steps.batch_size), ranks)


def _nearby(run: Run, steps: Steps, ranks: int) -> Ints:
    """Each rank takes a consecutive slice of the rows sorted by address, and has those in the order of the step."""
    size = steps.batch_size
    # 1. Sort each step's places by address, with empty rows last.
    addresses = np.full(len(steps.rows), np.iinfo(np.int64).max)
    for course in run.stretch(steps.first).mix.origin.courses.values():
        at = np.flatnonzero(np.isin(steps.rows.source, course.stream.sources))
        addresses[at] = course.addresses(steps.rows[at])
    by_address = np.argsort(addresses.reshape(-1, size), axis=1, kind="stable")
    # 2. Divide the rows that are not empty as evenly as can be. The first ranks get one more.
    each, rest = np.divmod(np.count_nonzero(steps.rows.source.reshape(-1, size) != EMPTY, axis=1)[:, None], ranks)
    counts = each + (np.arange(ranks) < rest)
    nth = np.arange(-(-size // ranks))
    is_filled = nth < counts[:, :, None]
    slices = np.where(is_filled, (np.cumsum(counts, axis=1) - counts)[:, :, None] + nth, 0)
    places = np.take_along_axis(by_address[:, None, :], slices, axis=2)
    # 3. Put each rank's rows back in order.
    return np.where(is_filled, np.sort(np.where(is_filled, places, size), axis=2), -1)


SEATINGS: dict[str, Seating] = {"interleave": _interleave, "balanced": _balanced, "nearby": _nearby}
