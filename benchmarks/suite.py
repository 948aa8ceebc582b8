"""What a suite is made of: contestants, the metrics shown for them, and goals."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

from benchmarks.stopwatch import Sample
from benchmarks.workspace import Workspace

Setup = Callable[[Workspace], object]


@dataclass(frozen=True)
class Contestant:
    """`run` and `setup` go to other processes, so they are module-level functions or partials of those."""

    name: str
    run: Callable[[Workspace], Sample]
    """One trial. Its working directory is empty at the start and removed at the end."""
    setup: Sequence[Setup] = ()
    """Untimed, in order, each once in a suite however many contestants name it."""
    work: str = "default"
    """Contestants with the same `work` must produce the same number of tokens."""


@dataclass(frozen=True)
class Metric:
    unit: str
    value: Callable[[Contestant, Sample], float]
    best: Callable[..., float]
    """`max` or `min`."""
    digits: int = 0


SECONDS = Metric("s", lambda _, sample: sample.seconds, min, digits=2)
PEAK_MEMORY = Metric("MB peak", lambda _, sample: sample.peak_bytes / 1e6, min)
TOKEN_RATE = Metric("M tokens/s", lambda _, sample: sample.tokens / sample.seconds / 1e6, max)


def counted(unit: str, figure: str, best: Callable[..., float], digits: int) -> Metric:
    """One of the `figures` of a sample."""
    return Metric(unit, lambda _, sample: sample.figures[figure], best, digits)


@dataclass(frozen=True)
class Goal:
    """A bound on a contestant's metric or, with `peers`, on its ratio to the best of them."""

    description: str
    contestant: str
    metric: Metric
    relation: Literal["at least", "at most"]
    bound: float
    peers: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Suite:
    contestants: Sequence[Contestant]
    """The table compares the first with each of the others."""
    metrics: Sequence[Metric]
    """The table compares them on the first."""
    goals: Sequence[Goal]
    one_core: bool = False
    service: Callable[[], AbstractContextManager[object]] = nullcontext
    """Runs around all the trials, which inherit the environment that it sets."""
    skipped: str | None = None
    """Why it cannot run here."""
