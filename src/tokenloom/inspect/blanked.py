"""Counts what the phases' `exclude` takes from the steps of a plan."""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.inspect.plan_tally import CHUNK, INPUTS, TARGETS, Progress
from tokenloom.sources.open_run import OpenRun


def tally_blanks(open_run: OpenRun, zero: Ints, first: int, end: int, progress: Progress) -> Ints:
    """A tally of the inputs and targets that are blanked in steps first:end, without the skipped steps.

    It visits every row from the first exclusion on, and reads no token.
    """
    tally = zero.copy()
    if (blanking := open_run.blanking) is None:
        return tally
    skipped = open_run.skipped
    step = max(first, blanking.first_step)
    while step < end:
        size = open_run.order.plan(step, 0).batch_size
        steps = open_run.order.plan(step, min(CHUNK, (end - step) * size)).part(step, end - step)
        lost = blanking.losses(steps, with_weights=False)
        hit = np.flatnonzero(lost.inputs + lost.targets)
        hit = hit[[number not in skipped for number in (step + hit // steps.batch_size).tolist()]] if skipped else hit
        np.add.at(tally[:, INPUTS], steps.rows.source[hit], lost.inputs[hit])
        np.add.at(tally[:, TARGETS], steps.rows.source[hit], lost.targets[hit])
        progress(len(steps.rows))
        step = steps.end
    return tally


def about_blanks(open_run: OpenRun) -> Iterator[str]:
    """Yields a warning for each phase of only an `exclude` that lies beyond the run's end."""
    steps = open_run.order.steps
    for phase in open_run.recipe.phases:
        if not phase.shapes_order and phase.step >= steps:
            yield f"The phase from step {phase.step:,} never starts: the run has {steps:,} steps."
