"""Numbers the steps that a loader has yet to serve, as trainers and samplers count: from 0, without gaps."""

import bisect
from dataclasses import dataclass

from tokenloom.loader import Loader
from tokenloom.order.run import FOREVER


@dataclass(frozen=True)
class Served:
    """The steps from `first` on, without the `skipped` ones: `count` in all."""

    first: int
    skipped: tuple[int, ...]
    count: int | None
    """None for a run without an end."""

    @classmethod
    def of(cls, loader: Loader) -> "Served":
        """The steps left to serve: for a training run from where it stands, for any other split from its start."""
        first = loader.step if loader.cursor.training else 0
        skipped = tuple(sorted(step for step in loader.cursor.skipped if first <= step < loader.cursor.steps))
        count = None if loader.cursor.steps == FOREVER else loader.cursor.steps - first - len(skipped)
        return cls(first, skipped, count)

    def step(self, number: int) -> int:
        """The step that is served after `number` others."""
        # Skipped step i has skipped[i] - first - i served steps before it.
        gaps = bisect.bisect_right(range(len(self.skipped)), number, key=lambda i: self.skipped[i] - self.first - i)
        return self.first + number + gaps

    def after(self, count: int) -> int:
        """Where the loader stands once it has served this many."""
        return self.step(count - 1) + 1 if count else self.first
