"""Which rank gets which of a step's rows. It never changes what the step holds."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows


@dataclass(frozen=True)
class Assignment:
    """Rank r takes rows r, r + world_size and so on. A rank that comes up short is topped up with an empty row."""

    world_size: int
    repeats: int = 1
    """A rank has each of its rows this many times, side by side."""

    def rows_per_rank(self, batch_size: int) -> int:
        return -(-batch_size // self.world_size) * self.repeats

    def places(self, batch_size: int, rank: int) -> Ints:
        """The place in the step of each of a rank's rows, or -1 for one that only tops it up."""
        places = rank + self.world_size * (np.arange(self.rows_per_rank(batch_size)) // self.repeats)
        return np.where(places < batch_size, places, -1)

    def seat(self, place: int) -> tuple[int, int]:
        """The inverse of `places`: the rank that has this place of a step, and its first row there."""
        return place % self.world_size, place // self.world_size * self.repeats

    def rows_of(self, steps: Steps, rank: int) -> Rows:
        """A rank's rows of each step, one step after the other."""
        if self.world_size == 1 and self.repeats == 1:
            return steps.rows
        inside = self.places(steps.batch_size, rank)
        starts = steps.batch_size * np.arange(len(steps.widths))
        places = np.where(inside < 0, -1, inside + starts[:, None])
        return Rows.join([steps.rows, Rows.empty(1)])[places.reshape(-1)]
