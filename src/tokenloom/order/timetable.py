"""Turns a recipe's tokens and percentages into steps, and works out the lengths of rows that its phases need."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from fractions import Fraction

from tokenloom.errors import TokenloomError
from tokenloom.order.ramps import Timeline, move_size
from tokenloom.recipe import Phase, Recipe
from tokenloom.recipe.phases import STARTS, part_of

FOREVER = 1 << 62
MOST_LENGTHS = 64


@dataclass(frozen=True)
class Length:
    """The inputs in a row, and in the long rows that `concat` shuffles and serves in parts."""

    seq_len: int
    max_seq_len: int


class _Clock:
    """Counts the tokens of a run, phase by phase. Every step counts as `batch_size` full rows."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.batch_size and recipe.seq_len
        self.sizes = Timeline(recipe.batch_size)
        self.seq_len = recipe.seq_len
        self.step = 0
        self.tokens = 0

    def step_at(self, tokens: int | Fraction) -> int:
        """The first step from here on before which the run has so many tokens."""
        missing = max(0, tokens - self.tokens)
        for first, end in self._spans(FOREVER):
            per_step = self.sizes.at(first) * self.seq_len
            if missing <= (end - first) * per_step:
                return first - (-missing // per_step)
            missing -= (end - first) * per_step
        return FOREVER

    def advance(self, step: int) -> None:
        self.tokens += self.seq_len * sum((end - first) * self.sizes.at(first) for first, end in self._spans(step))
        self.step = step

    def _spans(self, end: int) -> "itertools.pairwise[tuple[int, int]]":
        return itertools.pairwise([self.step, *self.sizes.changes(self.step, end), end])


def in_steps(recipe: Recipe) -> Recipe:
    """The recipe with `steps` for `total_tokens`, and with its phases in order, each `from_step` and `ramp` in steps.

    Phases that start at the same step stay apart.
    """
    clock = _Clock(recipe)
    total = recipe.total_tokens
    steps = None
    waiting = [deque(phase for phase in recipe.phases if getattr(phase, key) is not None) for key in STARTS]

    def start_of(phase: Phase) -> int:
        if phase.from_part is None:
            return phase.step if phase.from_tokens is None else clock.step_at(phase.from_tokens)
        if total is not None:
            return clock.step_at(part_of(phase.from_part) * total)
        assert isinstance(recipe.steps, int)
        return math.ceil(part_of(phase.from_part) * recipe.steps)

    def ramp_of(phase: Phase) -> int:
        if isinstance(phase.ramp, int):
            return phase.ramp
        if total is None:
            assert isinstance(recipe.steps, int)
            return math.ceil(part_of(phase.ramp) * recipe.steps)
        mean_size = Fraction(clock.sizes.at(clock.step) + (phase.batch_size or clock.sizes.last[1]), 2)
        return math.ceil(part_of(phase.ramp) * total / (mean_size * clock.seq_len))

    phases = []
    while any(waiting):
        # 1. Take the phase that starts next. If the tokens run out before it, that is where the run ends.
        start, number = min((start_of(queue[0]), number) for number, queue in enumerate(waiting) if queue)
        phase = waiting[number].popleft()
        if total is not None and steps is None and (end := clock.step_at(total)) <= start:
            steps = end
        # 2. Count the tokens up to it, and go on at its length and batch size.
        clock.advance(start)
        clock.seq_len = phase.seq_len or clock.seq_len
        ramp = ramp_of(phase)
        if phase.batch_size:
            move_size(clock.sizes, start, ramp, phase.batch_size, phase.batch_multiple)
        phases.append(phase.model_copy(update=dict.fromkeys(STARTS) | {"from_step": start, "ramp": ramp}))
    length = recipe.steps if total is None else steps or clock.step_at(total)
    return recipe.model_copy(update={"phases": tuple(phases), "steps": length})


def lengths_of(recipe: Recipe) -> Timeline[Length]:
    """The Length of every step of a recipe that is in steps.

    `restart` divides the run into eras. Each era's long rows are as long as its longest row, or as `max_seq_len`.
    """
    assert recipe.seq_len
    seq_len = recipe.seq_len
    eras = [{0: seq_len}]
    for phase in recipe.phases:
        seq_len = phase.seq_len or seq_len
        if phase.restart and phase.step:
            eras[-1].pop(phase.step, None)
            eras.append({})
        eras[-1][phase.step] = seq_len
    lengths = Timeline(Length(0, 0))
    for number, era in enumerate(filter(None, eras)):
        longest = recipe.max_seq_len
        if longest is None or (number and any(longest % seq_len for seq_len in era.values())):
            longest = max(era.values())
        for step, seq_len in era.items():
            lengths.set(step, Length(seq_len, longest))
    if len(distinct(lengths)) > MOST_LENGTHS:
        raise TokenloomError(f"phases: a run has at most {MOST_LENGTHS} values of seq_len. Use fewer.")
    return lengths


def distinct(lengths: Timeline[Length]) -> list[Length]:
    """The different lengths of a run, in the order in which they first come."""
    return list(dict.fromkeys(lengths.at(step) for step in [0, *lengths.changes(0, FOREVER)]))
