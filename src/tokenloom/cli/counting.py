"""A line on a terminal's stderr, for commands that have to go through many rows or tokens."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS = 1.0


@contextmanager
def counted(pattern: str) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes each further amount, and shows their sum. The line is wiped at the end."""
    total, line, due = 0, "", 0.0

    def add(amount: int) -> None:
        nonlocal total, line, due
        total, now = total + amount, time.monotonic()
        if now < due:
            return
        if due and sys.stderr.isatty():
            line = pattern.format(total)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        due = now + _SECONDS

    try:
        yield add
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
