"""The rows of some consecutive steps, ready to be read."""

from dataclasses import dataclass, field
from typing import Any

from tokenloom.arrays import Ints
from tokenloom.order.run import Steps
from tokenloom.order.stream import Rows


@dataclass(frozen=True)
class StepPlan:
    """The rows of consecutive steps and their locations. Planning many at once leaves a batch one kernel call."""

    steps: Steps
    own: Rows
    """This rank's rows, `per_step` for each step. A blanked row that is no sequence of tokens is an empty one."""
    per_step: int
    located: Any
    """The result of `BatchShape.locate` for `own`."""
    widths: list[int]
    targets: list[int]
    """Each step's number of targets, over all ranks."""
    items: list[float]
    """Each step's `num_items_in_batch`."""
    source_ids: Ints
    """For each `Rows.source`, its place among all the recipe's sources. EMPTY indexes the last entry, which is -1."""
    edition: int
    """The run's `edition` when this plan was made."""
    blanked_steps: frozenset[int] = frozenset()
    """The steps whose sequences lose something to a phase's `exclude`, on any rank."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What batches have worked out for all its steps, when the first of them was asked."""
    epochs: dict[int, int] = field(default_factory=dict)
    """A cache of epochs, by step."""

    def rows_of(self, step: int) -> Rows:
        """The rows of one step, over all ranks."""
        return self.steps.part(step, 1).rows
