"""Values that change over the steps of a run, at once or along a ramp."""

import bisect
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Generic, TypeVar

Value = TypeVar("Value")

# A ramp is a flight of at most so many stairs. A seek passes over each stair of shares, but over none of batch sizes.
SHARE_STAIRS = 64
SIZE_STAIRS = 1024


class Timeline(Generic[Value]):
    """A value for every step. Each holds from its first step until the next one's, and the last for ever."""

    def __init__(self, value: Value) -> None:
        self._firsts = [0]
        self._values = [value]

    @property
    def last(self) -> tuple[int, Value]:
        """The step from which it no longer changes, and its value from there on."""
        return self._firsts[-1], self._values[-1]

    def at(self, step: int) -> Value:
        return self._values[bisect.bisect_right(self._firsts, step) - 1]

    def changes(self, first: int, end: int) -> list[int]:
        """The steps after `first` and before `end` at which the value changes."""
        return self._firsts[bisect.bisect_right(self._firsts, first) : bisect.bisect_left(self._firsts, end)]

    def set(self, step: int, value: Value) -> None:
        """Gives all steps from this one on the value."""
        kept = bisect.bisect_left(self._firsts, step)
        del self._firsts[kept:], self._values[kept:]
        if not kept or self._values[-1] != value:
            self._firsts.append(step)
            self._values.append(value)


def move_size(sizes: Timeline[int], first: int, steps: int, size: int, multiple: int) -> None:
    """Moves the batch size to `size` over some steps. On the way it is rounded to a `multiple`."""
    old = sizes.at(first)
    for step, part in _stairs(first, steps, SIZE_STAIRS):
        sizes.set(step, multiple * max(1, _nearest((old + (size - old) * part) / multiple)))
    sizes.set(first + steps, size)


def move_shares(shares: Timeline[dict[str, int]], first: int, steps: int, target: dict[str, int]) -> None:
    """Moves the shares to `target` over some steps. A stream that is not served has no entry."""
    old = shares.at(first)
    for step, part in _stairs(first, steps, SHARE_STAIRS):
        moved = {name: _nearest(old.get(name, 0) * (1 - part) + target.get(name, 0) * part) for name in old | target}
        shares.set(step, {name: share for name, share in moved.items() if share})
    shares.set(first + steps, target)


def _stairs(first: int, steps: int, most: int) -> Iterator[tuple[int, Fraction]]:
    """Each stair's first step, and how far along the ramp its middle is. So the stairs sum to what a line would."""
    count = min(steps, most)
    edges = [number * steps // count for number in range(count + 1)] if count else []
    return ((first + low, Fraction(low + high, 2 * steps)) for low, high in itertools.pairwise(edges))


def _nearest(value: Fraction) -> int:
    return math.floor(value + Fraction(1, 2))
