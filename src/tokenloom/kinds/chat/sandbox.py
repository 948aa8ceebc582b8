"""Runs a chat template as transformers would, in jinja2's sandbox, on plain data, and within limits."""

import datetime
import functools
import json
from collections.abc import Callable, Iterator
from types import BuiltinMethodType
from typing import Any

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenloom.kinds.chat import budget
from tokenloom.kinds.chat.budget import MOST_ADDED, SMALL, Budget

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_TEXT_METHODS = frozenset({"strip", "lstrip", "rstrip", "split", "startswith", "endswith"})
# Common filters that make nothing larger than what they are given.
_FREE_FILTERS = frozenset({"trim", "length", "count", "default", "first", "last", "items", "safe"})
_MOST_INDENT = 64
_TERMS_PER_CHECK = 8


class _Generation(jinja2.ext.Extension):
    """Accepts {% generation %} blocks. Masks never depend on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Generator(CodeGenerator):
    """Pays for what `+` and `~` make. The test for a small text is written in line, since a call would cost more."""

    _OPEN = "(made if type(made := "
    _CLOSE = f") is str and len(made) < {SMALL} else environment.made(made))"

    def visit_Add(self, node: nodes.Expr, frame: Frame) -> None:
        terms: list[nodes.Expr] = []
        while isinstance(node, nodes.Add) and len(terms) < _TERMS_PER_CHECK:
            terms.insert(0, node.right)
            node = node.left
        self.write(self._OPEN)
        self.visit(node, frame)
        for term in terms:
            self.write(" + ")
            self.visit(term, frame)
        self.write(self._CLOSE)

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        if len(node.nodes) > _TERMS_PER_CHECK:
            self.write("environment.concat(map(str, (")
            for term in node.nodes:
                self.visit(term, frame)
                self.write(", ")
            self.write(")))")
        else:
            self.write(self._OPEN)
            super().visit_Concat(node, frame)
            self.write(self._CLOSE)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    code_generator_class = _Generator
    concat = staticmethod(budget.joined)
    made = staticmethod(budget.made)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` otherwise costs an exception each time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # `loop.first` is as common, and the sandbox's checks cost more than the rest of a simple template.
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if type(obj) is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        if type(obj) is Namespace and attribute[0] != "_" and (value := getattr(obj, attribute, self)) is not self:
            return value
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Records from Python may hold any object, and its methods are not the template's to call.
        foreign = type(obj).__module__.partition(".")[0] not in ("builtins", "jinja2", "markupsafe")
        return not foreign and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, callee: Any, /, *arguments: Any, **named: Any) -> Any:
        allowed = budget.current.get()
        allowed.spend(budget.CALL_STEPS)
        named.pop("_loop_vars", None)  # only for functions that take the context, and there are none
        named.pop("_block_vars", None)
        if type(callee) is Macro:
            return callee(context.eval_ctx, *arguments, **named)
        if type(callee) is LoopContext:  # of a recursive loop
            arguments = tuple(map(budget.looped, arguments))
        method = getattr(callee, "__wrapped__", callee)  # the sandbox wraps `format`
        if (size := budget.METHOD_SIZES.get(getattr(method, "__name__", ""))) and hasattr(method, "__self__"):
            arguments = _listed(arguments)
            allowed.fit(size(method.__self__, *arguments, **named))
        if type(callee) is BuiltinMethodType:
            return budget.made(callee(*arguments, **named))
        return budget.made(super().call(context, callee, *arguments, **named))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if type(left) is int:
                return left % right
            budget.current.get().fit(budget.formatted(left, *(right if isinstance(right, tuple) else [right])))
            return budget.made(left % right)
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
        return budget.made(super().call_binop(context, operator, left, right))


def _raise_exception(message: object) -> None:
    raise jinja2.TemplateError(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    widths = [len(each) if isinstance(each, str) else each for each in (indent or 0, *(separators or ()))]
    if max(widths) > _MOST_INDENT:
        raise jinja2.TemplateError(f"it asks tojson for an indent or a separator of more than {_MOST_INDENT}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _paying(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, within the budget."""
    size, first = budget.FILTER_SIZES.get(name), int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def paying(*arguments: Any, **named: Any) -> Any:
        if size:
            arguments = _listed(arguments) if name == "join" else arguments
            budget.current.get().fit(size(*arguments[first:], **named))
        result = function(*arguments, **named)
        return result if type(result) is str and len(result) < SMALL else budget.made(result)

    return paying


@jinja2.pass_context  # or jinja2 runs it just once, ahead of time, on a constant
def _looped(context: Any, items: Any) -> Any:
    return budget.looped(items)


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """So that measuring them does not use them up."""
    return tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)


@functools.lru_cache(16)
def compiled(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
    filters: dict[str, Any] = environment.filters
    filters["tojson"] = _tojson
    filters |= {name: _paying(name, function) for name, function in filters.items() if name not in _FREE_FILTERS}
    filters["looped"] = _looped
    environment.globals["raise_exception"] = _raise_exception
    del environment.globals["lipsum"]  # random text, of any length
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "looped", [], [], None, None, lineno=loop.lineno, environment=environment)
    # jinja2 tries the filters of constants now. One that needs a budget finds none, and is left for the render.
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # each render copies them, which is slow from a ChainMap
    return template


def render(source: str, variables: dict[str, Any], date: datetime.date) -> str:
    """Raises whatever the template does. `date` is what it takes for today."""
    template, allowed = compiled(source), Budget(variables)
    functions = {"range": allowed.range, "strftime_now": lambda form: date.strftime(form)}
    context = template.new_context({**template.globals, **variables, **functions}, shared=True)
    parts, size = [], 0
    token = budget.current.set(allowed)
    try:
        for part in template.root_render_func(context):
            parts.append(part)
            size += len(part)
            if size > MOST_ADDED:
                allowed.fit(size, "writes")
    finally:
        budget.current.reset(token)
    return "".join(parts)
