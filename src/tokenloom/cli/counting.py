"""Shows a running count on a terminal's stderr, for commands that go through many rows or tokens."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REFRESH_SECONDS = 1.0


@contextmanager
def counted(pattern: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count, which is shown through `pattern` and erased at the end."""
    total = 0
    line = ""
    due = 0.0

    def add(amount: int) -> None:
        nonlocal total, line, due
        total += amount
        now = time.monotonic()
        if now < due:
            return
        if due and sys.stderr.isatty():
            line = pattern.format(total)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        due = now + _REFRESH_SECONDS

    try:
        yield add
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
