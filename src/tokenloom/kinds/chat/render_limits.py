"""Limits on the work and the output of one render of a chat template.

Work is counted in steps and never timed, so every machine refuses the same templates.
"""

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
CALL_STEPS = 40
"""Steps charged for one call of a function, method or macro."""
BYTES_PER_STEP = 64
"""Building a value costs one step for this many bytes of it."""
SMALL = 4096
"""A text shorter than this is not worth counting."""


class Budget:
    """What one render has used, and its limits. Going over a limit raises jinja2's TemplateError.

    The limits grow with the size of the input. Measuring that costs as much as a render, so it is done only once a base
    limit is passed.
    """

    range_items = 0
    steps = 0
    most_steps = MOST_STEPS
    most_size = MOST_ADDED
    input_measured = False

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    def _scale_limits_to_input(self) -> None:
        if not self.input_measured:
            extra = 4 * len(repr(self._variables))
            self.most_steps = MOST_STEPS + extra
            self.most_size = min(MOST_OUTPUT, MOST_ADDED + extra)
            self.input_measured = True

    def spend(self, steps: int) -> None:
        """Counts steps against the limit on work."""
        self.steps += steps
        if self.steps > self.most_steps:
            self._scale_limits_to_input()
            if self.steps > self.most_steps:
                raise TemplateError(f"it takes more than {self.most_steps:,} steps")

    def check_size(self, size: int, verb: str = "makes a value of") -> None:
        """Raises if a value of this size is over the limit. `verb` goes into the message."""
        if size > self.most_size:
            self._scale_limits_to_input()
            if size > self.most_size:
                raise TemplateError(f"it {verb} more than {self.most_size:,} characters")

    def range(self, *arguments: int) -> range:
        """The `range` that templates call, which counts its numbers against MOST_COUNTING."""
        numbers = range(*arguments)
        self.range_items += len(numbers)
        if self.range_items > MOST_COUNTING:
            raise TemplateError(f"it counts through more than {MOST_COUNTING:,} numbers")
        return numbers


current: ContextVar[Budget] = ContextVar("budget")
"""The budget of the render in progress."""


def count_value(value: Any) -> Any:
    """Counts the size of a value that the template built against its limits, and returns the value."""
    if isinstance(value, str | bytes):
        size = used = len(value)
    elif isinstance(value, list | tuple | dict):
        size = len(value)
        used = 8 * len(value)
    else:
        return value
    if used >= SMALL:
        budget = current.get()
        budget.check_size(size)
        budget.spend(used // BYTES_PER_STEP)
    return value


def count_loop(items: Any) -> Any:
    """Counts a loop over `items` against the limit on work, and returns what to iterate over."""
    try:
        count = len(items)
    except TypeError:
        return _count_each_item(iter(items))
    current.get().spend(count)
    return items


def _count_each_item(items: Iterator[Any]) -> Iterator[Any]:
    budget = current.get()
    for item in items:
        budget.spend(CALL_STEPS)  # a filter makes each of them
        yield item


def join_output(parts: Iterable[str]) -> str:
    """Joins the output of a macro or a block, checking its size first."""
    parts = list(parts)
    if (size := sum(map(len, parts))) >= SMALL:
        current.get().check_size(size)
        return count_value("".join(parts))
    return "".join(parts)


def _sum_of_ints(*values: Any) -> int:
    return sum(abs(value) for value in values if isinstance(value, int))


def _padded_size(value: Any, *arguments: Any, **named: Any) -> int:
    return _sum_of_ints(*arguments, *named.values())


def _expandtabs_size(text: Any, tabsize: int = 8) -> int:
    return text.count("\t" if isinstance(text, str) else b"\t") * tabsize


def _indent_size(s: Any, width: Any = 4, first: bool = False, blank: bool = False) -> int:
    return (len(str(s).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _wordwrap_size(
    s: Any, width: int = 79, break_long_words: bool = True, wrapstring: Any = None, *_: Any, **__: Any
) -> int:
    return len(s) * len(wrapstring or "")


def _replace_size(s: Any, old: Any, new: Any, count: int | None = None) -> int:
    if not isinstance(s, bytes):
        s = str(s)
        old = str(old)
        new = str(new)
    found = s.count(old) if len(new) > len(old) else 0
    return len(s) + (found if count is None or count < 0 else min(found, count)) * (len(new) - len(old))


def _translate_size(text: Any, table: Any, *_: Any) -> int:
    values = table.values() if isinstance(table, dict) else table or ()
    return len(text) * max((len(value) for value in values if isinstance(value, str)), default=1)


def _join_filter_size(value: Any, d: Any = "", attribute: Any = None) -> int:
    return len(value) * len(str(d)) + sum(len(item) for item in value if isinstance(item, str | bytes))


def _join_method_size(text: Any, items: Any) -> int:
    return _join_filter_size(items, text)


def format_size(form: Any, /, *arguments: Any, **named: Any) -> int:
    """Estimates the size of the result of `%` or `format`, from its field widths and its longest argument."""
    form = str(form)
    values = [*arguments, *named.values()]
    values += [inner for value in arguments if isinstance(value, dict) for inner in value.values()]
    specs = re.findall(r"%(?:\([^()]*\))?([-+ #\d.*]*)|\{[^{}:]*(:[^}]*)?", form)
    widths = " ".join(map("".join, specs))
    given = _sum_of_ints(*values) if "*" in widths or "{" in widths else 0
    longest = max((len(value) for value in values if isinstance(value, str)), default=0)
    # A few places cannot multiply a text by much, and the result is measured too.
    return sum(map(int, re.findall(r"\d+", widths))) + len(specs) * given + len(specs) // 8 * longest


# The methods and filters whose result can be many times the size of their arguments. Each has a function that takes the
# same arguments and estimates that size, so that the call can be refused before it allocates anything.
METHOD_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded_size),
    "expandtabs": _expandtabs_size,
    "format": format_size,
    "format_map": format_size,
    "join": _join_method_size,
    "replace": _replace_size,
    "translate": _translate_size,
}
FILTER_SIZES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("batch", "center", "round", "slice"), _padded_size),
    "format": format_size,
    "indent": _indent_size,
    "join": _join_filter_size,
    "replace": _replace_size,
    "wordwrap": _wordwrap_size,
}
