"""Timing inside a trial."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

LAUNCHED_AT = "BENCHMARK_LAUNCHED_AT"
"""The environment variable with the harness's `time.monotonic()` from just before it started this process."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    seconds: float
    tokens: int
    peak_bytes: int
    stopped_at: float
    figures: dict[str, float]
    """What the trial counted besides its tokens."""


class Stopwatch:
    """Times a `with` block. What follows the block, such as counting tokens, costs neither time nor memory."""

    def __init__(self, *, since_launch: bool = False) -> None:
        self._since_launch = since_launch

    def __enter__(self) -> Self:
        self._started_at = float(os.environ[LAUNCHED_AT]) if self._since_launch else time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped_at = time.monotonic()
        self._peak_bytes = _own_peak_bytes()

    def sample(self, tokens: int, **figures: float) -> Sample:
        seconds = self._stopped_at - self._started_at
        return Sample(
            seconds=seconds,
            tokens=int(tokens),
            peak_bytes=self._peak_bytes,
            stopped_at=self._stopped_at,
            figures=figures,
        )


def _own_peak_bytes() -> int:
    """Linux's high-water mark, which catches spikes between the harness's readings; 0 elsewhere.

    `getrusage` will not do: its peak is inherited from the parent.
    """
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0
