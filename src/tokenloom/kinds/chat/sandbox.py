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
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenloom.kinds.chat import render_limits
from tokenloom.kinds.chat.render_limits import MOST_ADDED, SMALL, Budget

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_TEXT_METHODS = frozenset({"strip", "lstrip", "rstrip", "split", "startswith", "endswith"})
# Common filters that make nothing larger than what they are given.
_FREE_FILTERS = frozenset({"trim", "length", "count", "default", "first", "last", "items", "safe"})
_MOST_INDENT = 64
_MOST_INT_BITS = 4096
_TERMS_PER_CHECK = 8


class _GenerationTag(jinja2.ext.Extension):
    """Accepts {% generation %} blocks. Masks never depend on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _CountingCodeGenerator(CodeGenerator):
    """Generates code that counts the results of `+` and `~` against the render's limits.

    The test for a small text is written inline, since a call would cost more. So is the look-up of a message's key.
    """

    _OPEN = "(built if type(built := "
    _CLOSE = f") is str and len(built) < {SMALL} else environment.count_value(built))"

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str and isinstance(node.node, nodes.Name):
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr not in _DICT_ATTRIBUTES and isinstance(node.node, nodes.Name):
            self._look_up(node.node, node.attr, "getattr", frame)
        else:
            super().visit_Getattr(node, frame)

    def _look_up(self, name: nodes.Name, key: str, method: str, frame: Frame) -> None:
        """Takes a key that a plain dict has, and leaves all else to this method of the environment."""
        variable = frame.symbols.ref(name.name)
        self.write(f"({variable}[{key!r}] if type({variable}) is dict and {key!r} in {variable} else ")
        self.write(f"environment.{method}(")
        self.visit(name, frame)
        self.write(f", {key!r}))")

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


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    """jinja2's immutable sandbox, with limits on calls and operators, and fast paths for common look-ups."""

    intercepted_binops = frozenset({"*", "**", "%"})
    code_generator_class = _CountingCodeGenerator
    concat = staticmethod(render_limits.join_output)
    count_value = staticmethod(render_limits.count_value)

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
        """Makes a call for the template, counting the call and the size of its result."""
        budget = render_limits.current.get()
        budget.spend(render_limits.CALL_STEPS)
        named.pop("_loop_vars", None)  # only for functions that take the context, and there are none
        named.pop("_block_vars", None)
        if type(callee) is Macro:
            return callee(context.eval_ctx, *arguments, **named)
        if type(callee) is LoopContext:  # of a recursive loop
            arguments = tuple(map(render_limits.count_loop, arguments))
        method = getattr(callee, "__wrapped__", callee)  # the sandbox wraps `format`
        if (size := render_limits.METHOD_SIZES.get(getattr(method, "__name__", ""))) and hasattr(method, "__self__"):
            arguments = _materialized(arguments)
            budget.check_size(size(method.__self__, *arguments, **named))
        if type(callee) is BuiltinMethodType:
            return render_limits.count_value(callee(*arguments, **named))
        return render_limits.count_value(super().call(context, callee, *arguments, **named))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Applies `%`, `*` or `**`, unless the result would be too large."""
        if operator == "%":
            if type(left) is int:
                return left % right
            render_limits.current.get().check_size(
                render_limits.format_size(left, *(right if isinstance(right, tuple) else [right]))
            )
            return render_limits.count_value(left % right)
        sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
        if all(isinstance(size, int) for size in sizes):
            numbers = isinstance(left, int) and isinstance(right, int)
            if operator == "**" and numbers:
                too_large = left.bit_length() * right > _MOST_INT_BITS
            elif numbers:
                too_large = left.bit_length() + right.bit_length() > _MOST_INT_BITS
            else:
                too_large = sizes[0] * sizes[1] > MOST_ADDED
            if too_large:
                raise jinja2.TemplateError(f"it makes too large a value with {operator}")
        return render_limits.count_value(super().call_binop(context, operator, left, right))


def _raise_exception(message: object) -> None:
    raise jinja2.TemplateError(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    widths = [len(each) if isinstance(each, str) else each for each in (indent or 0, *(separators or ()))]
    if max(widths) > _MOST_INDENT:
        raise jinja2.TemplateError(f"it asks tojson for an indent or a separator of more than {_MOST_INDENT}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter so that the size of its result counts against the render's limits."""
    size = render_limits.FILTER_SIZES.get(name)
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # jinja2 passes some filters a context first

    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        if size:
            arguments = _materialized(arguments) if name == "join" else arguments
            render_limits.current.get().check_size(size(*arguments[first:], **named))
        result = function(*arguments, **named)
        return result if type(result) is str and len(result) < SMALL else render_limits.count_value(result)

    return limited


@jinja2.pass_context  # or jinja2 runs it just once, ahead of time, on a constant
def _count_loop_filter(context: Any, items: Any) -> Any:
    return render_limits.count_loop(items)


def _materialized(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turns iterators among the arguments into lists, so that measuring them does not use them up."""
    return tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)


@functools.lru_cache(16)
def compiled(source: str, environment_class: Callable[..., LimitedEnvironment]) -> jinja2.Template:
    """Compiles a template's text, with every loop and every costly filter counted against the limits."""
    environment = environment_class(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    filters: dict[str, Any] = environment.filters
    filters["tojson"] = _tojson
    filters |= {
        name: _limited_filter(name, function) for name, function in filters.items() if name not in _FREE_FILTERS
    }
    filters["looped"] = _count_loop_filter
    environment.globals["raise_exception"] = _raise_exception
    del environment.globals["lipsum"]  # random text, of any length
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "looped", [], [], None, None, lineno=loop.lineno, environment=environment)
    # jinja2 tries the filters of constants now. One that needs a budget finds none, and is left for the render.
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # each render copies them, which is slow from a ChainMap
    return template


def render(
    source: str,
    variables: dict[str, Any],
    date: datetime.date,
    environment_class: Callable[..., LimitedEnvironment] = LimitedEnvironment,
) -> str:
    """Renders a template's text. Raises whatever the template does. `date` is what it takes for today."""
    template = compiled(source, environment_class)
    budget = Budget(variables)
    names = {**template.globals, **variables, "range": budget.range, "strftime_now": lambda form: date.strftime(form)}
    context = Context(template.environment, names, template.name, template.blocks)
    parts = []
    size = 0
    token = render_limits.current.set(budget)
    try:
        for part in template.root_render_func(context):
            parts.append(part)
            size += len(part)
            if size > MOST_ADDED:
                budget.check_size(size, "writes")
    finally:
        render_limits.current.reset(token)
    return "".join(parts)
