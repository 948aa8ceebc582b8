"""A line on a terminal's stderr, for plans that have to go through many rows."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS = 1.0


@contextmanager
def rows_counted() -> Iterator[Callable[[int], None]]:
    """Gives a function that takes each further number of rows. The line is wiped at the end."""
    total, line, due = 0, "", 0.0

    def add(rows: int) -> None:
        nonlocal total, line, due
        total, now = total + rows, time.monotonic()
        if now < due:
            return
        if due and sys.stderr.isatty():
            line = f"counted {total:,} rows"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        due = now + _SECONDS

    try:
        yield add
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
