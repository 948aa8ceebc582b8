"""The rows of some consecutive steps, ready to be read."""

from dataclasses import dataclass, field
from typing import Any

from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows


@dataclass(frozen=True)
class StepPlan:
    """Planning many steps at once leaves each batch with one kernel call."""

    steps: Steps
    own: Rows
    """This rank's rows, `per_step` for each step."""
    per_step: int
    located: Any
    """What the batch shape has worked out about where they lie."""
    widths: list[int]
    targets: list[int]
    """Of each step, on all ranks."""
    items: list[float]
    """Each step's `num_items_in_batch`."""
    epochs: dict[int, int] = field(default_factory=dict)
    """Of the steps for which it has been worked out."""

    def rows_of(self, step: int) -> Rows:
        """On all ranks."""
        start = (step - self.steps.first) * self.steps.batch_size
        return self.steps.rows[start : start + self.steps.batch_size]
