"""Finds the names that code only counts or logs into, as in `calls += 1` and `self.seen.append(x)`."""

import dis
import itertools
from collections.abc import Iterable
from types import CodeType

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_ADDERS = ("append", "extend", "add", "update")
KINDS = (int, float, list, set, dict)
"""Adding to one of these has no result, so what it held before cannot matter."""


def tallies(codes: Iterable[CodeType]) -> frozenset[str]:
    """Variables and attributes that some of the code adds to, and that none of it reads in any other way."""
    added: set[str] = set()
    read: set[str] = set()
    for code in codes:
        steps = list(dis.get_instructions(code))
        # What is loaded at the very place where an assignment's target starts is part of that target.
        targets = {_start(step) for step in steps if step.opname.startswith("STORE_")} - {None}
        read.update(constant for constant in code.co_consts if isinstance(constant, str))  # for getattr
        for step, following in itertools.pairwise(steps):
            if step.opname in _LOADS:
                adds = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _ADDERS
                (added if adds or _start(step) in targets else read).add(step.argval)
    return frozenset(added - read)


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
