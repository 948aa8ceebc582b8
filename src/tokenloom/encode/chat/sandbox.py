"""Runs a chat template as transformers would, in jinja2's sandbox, on plain data, and within limits."""

import datetime
import functools
import json
from collections.abc import Callable
from typing import Any

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_OUTPUT = 1 << 29
"""Characters that a template may write."""
MOST_ADDED = 1 << 24
"""Characters that it may write beyond four times those of its input, or make with one `*`."""
MOST_COUNTING = 5_000_000
"""Numbers that it may draw from `range`, over one conversation."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


class _Generation(jinja2.ext.Extension):
    """Accepts {% generation %} blocks. Masks never depend on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` otherwise costs an exception each time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # `loop.first` is as common, and the sandbox's checks cost more than the rest of a simple template.
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Records from Python may hold any object, and its methods are not the template's to call.
        foreign = type(obj).__module__.partition(".")[0] not in ("builtins", "jinja2", "markupsafe")
        return not foreign and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
        if all(isinstance(size, int) for size in sizes):
            numbers = isinstance(left, int) and isinstance(right, int)
            if operator == "**" and numbers:
                too_large = left.bit_length() * right > 4096
            else:
                too_large = (
                    left.bit_length() + right.bit_length() > 4096 if numbers else sizes[0] * sizes[1] > MOST_ADDED
                )
            if too_large:
                raise jinja2.TemplateError(f"it makes too large a value with {operator}")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: object) -> None:
    raise jinja2.TemplateError(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(16)
def compiled(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each render copies them, which is slow from a ChainMap
    return template


def render(source: str, variables: dict[str, Any], date: datetime.date) -> str:
    """Raises whatever the template does. `date` is what it takes for today."""
    counted = 0

    def limited_range(*arguments: int) -> range:
        nonlocal counted
        numbers = range(*arguments)
        counted += len(numbers)
        if counted > MOST_COUNTING:
            raise jinja2.TemplateError(f"it counts through more than {MOST_COUNTING:,} numbers")
        return numbers

    functions: dict[str, Callable[..., Any]] = {
        "range": limited_range,
        "strftime_now": lambda form: date.strftime(form),
    }
    parts, size, most = [], 0, MOST_ADDED
    for part in compiled(source).generate(variables | functions):
        parts.append(part)
        size += len(part)
        if size > most:
            most = min(MOST_OUTPUT, MOST_ADDED + 4 * len(repr(variables)))
            if size > most:
                raise jinja2.TemplateError(f"it writes more than {most:,} characters")
    return "".join(parts)
