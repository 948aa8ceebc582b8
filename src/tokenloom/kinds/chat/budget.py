"""What one render of a chat template may spend. Work is counted and never timed, so every machine refuses alike."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import TemplateError

MOST_OUTPUT = 1 << 29
"""Characters that a template may write, or hold in one value."""
MOST_ADDED = 1 << 24
"""How many of them may be beyond four times those of its input."""
MOST_COUNTING = 5_000_000
"""Numbers that it may draw from `range`."""
MOST_STEPS = 20_000_000
"""Steps that it may take beyond four for each character of its input. A step is one turn of a loop."""
CALL_STEPS, BYTES_PER_STEP = 40, 64
SMALL = 4096
"""A text shorter than this is not worth counting."""


class Budget:
    """Measuring the input costs as much as a render, so that waits until a fixed limit is passed."""

    counted, steps, most_steps, most_size, measured = 0, 0, MOST_STEPS, MOST_ADDED, False

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    def _allow_for_input(self) -> None:
        if not self.measured:
            extra = 4 * len(repr(self._variables))
            self.most_steps, self.most_size = MOST_STEPS + extra, min(MOST_OUTPUT, MOST_ADDED + extra)
            self.measured = True

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self.most_steps:
            self._allow_for_input()
            if self.steps > self.most_steps:
                raise TemplateError(f"it takes more than {self.most_steps:,} steps")

    def fit(self, size: int, verb: str = "makes a value of") -> None:
        if size > self.most_size:
            self._allow_for_input()
            if size > self.most_size:
                raise TemplateError(f"it {verb} more than {self.most_size:,} characters")

    def range(self, *arguments: int) -> range:
        numbers = range(*arguments)
        self.counted += len(numbers)
        if self.counted > MOST_COUNTING:
            raise TemplateError(f"it counts through more than {MOST_COUNTING:,} numbers")
        return numbers


current: ContextVar[Budget] = ContextVar("budget")


def made(value: Any) -> Any:
    """Pays for a value that the template has built."""
    if isinstance(value, str | bytes):
        size = used = len(value)
    elif isinstance(value, list | tuple | dict):
        size, used = len(value), 8 * len(value)
    else:
        return value
    if used >= SMALL:
        budget = current.get()
        budget.fit(size)
        budget.spend(used // BYTES_PER_STEP)
    return value


def looped(items: Any) -> Any:
    """Pays for a loop over these."""
    try:
        count = len(items)
    except TypeError:
        return _one_by_one(iter(items))
    current.get().spend(count)
    return items


def _one_by_one(items: Iterator[Any]) -> Iterator[Any]:
    budget = current.get()
    for item in items:
        budget.spend(CALL_STEPS)  # a filter makes each of them
        yield item


def joined(parts: Iterable[str]) -> str:
    """The output of a macro or a block."""
    parts = list(parts)
    if (size := sum(map(len, parts))) >= SMALL:
        current.get().fit(size)
        return made("".join(parts))
    return "".join(parts)


def _numbers(*values: Any) -> int:
    return sum(abs(value) for value in values if isinstance(value, int))


def _padded(value: Any, *arguments: Any, **named: Any) -> int:
    return _numbers(*arguments, *named.values())


def _tabs(text: Any, tabsize: int = 8) -> int:
    return text.count("\t" if isinstance(text, str) else b"\t") * tabsize


def _indented(s: Any, width: Any = 4, first: bool = False, blank: bool = False) -> int:
    return (len(str(s).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _wrapped(s: Any, width: int = 79, break_long_words: bool = True, wrapstring: Any = None, *_: Any, **__: Any) -> int:
    return len(s) * len(wrapstring or "")


def _replaced(s: Any, old: Any, new: Any, count: int | None = None) -> int:
    if not isinstance(s, bytes):
        s, old, new = str(s), str(old), str(new)
    found = s.count(old) if len(new) > len(old) else 0
    return len(s) + (found if count is None or count < 0 else min(found, count)) * (len(new) - len(old))


def _translated(text: Any, table: Any, *_: Any) -> int:
    values = table.values() if isinstance(table, dict) else table or ()
    return len(text) * max((len(value) for value in values if isinstance(value, str)), default=1)


def _join(value: Any, d: Any = "", attribute: Any = None) -> int:
    return len(value) * len(str(d)) + sum(len(item) for item in value if isinstance(item, str | bytes))


def _between(text: Any, items: Any) -> int:
    return _join(items, text)


def formatted(form: Any, /, *arguments: Any, **named: Any) -> int:
    """Of `%` and `format`: the widths, and the longest text in every place."""
    form, values = str(form), [*arguments, *named.values()]
    values += [inner for value in arguments if isinstance(value, dict) for inner in value.values()]
    specs = re.findall(r"%(?:\([^()]*\))?([-+ #\d.*]*)|\{[^{}:]*(:[^}]*)?", form)
    widths = " ".join(map("".join, specs))
    given = _numbers(*values) if "*" in widths or "{" in widths else 0
    longest = max((len(value) for value in values if isinstance(value, str)), default=0)
    # A few places cannot multiply a text by much, and the result is measured too.
    return sum(map(int, re.findall(r"\d+", widths))) + len(specs) * given + len(specs) // 8 * longest


# What can make a value many times the size of its arguments, with about how large that will be.
METHOD_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    "expandtabs": _tabs,
    "format": formatted,
    "format_map": formatted,
    "join": _between,
    "replace": _replaced,
    "translate": _translated,
}
FILTER_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("batch", "center", "round", "slice"), _padded),
    "format": formatted,
    "indent": _indented,
    "join": _join,
    "replace": _replaced,
    "wordwrap": _wrapped,
}
