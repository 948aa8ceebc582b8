"""Renders a conversation with placeholders for its texts, and proves that the template does not look into them.

A placeholder stands for any text that is not empty and has no white space at either end. It is a plain string, so it
shows in every value that is built from it. Each operand in the template's syntax tree is checked as it is used: one
that holds a placeholder may only be joined, stored, trimmed, written or asked for its type. If the render ends, the
template takes the same steps for any such texts, and writes them where it wrote the placeholders.

A template may also search a text for a word such as `</think>`. The proof then holds for the texts that lack the word.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace

from tokenloom.kinds.chat import sandbox
from tokenloom.kinds.chat.messages import Conversation
from tokenloom.kinds.chat.render_limits import Budget
from tokenloom.kinds.chat.template import Template

EDGE = "\ufdd3"
"""A placeholder is EDGE, its message's number, EDGE."""
# More than the names that a template may assign at once, so that unpacking a placeholder always fails.
_DIGITS = 16
_TYPE_TESTS = frozenset(
    {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "boolean", "true", "false"}
)
_CONTAINER_FILTERS = frozenset({"length", "count", "first", "last", "list", "reverse", "items"})
_TRIMS = frozenset({"strip", "lstrip", "rstrip"})
_SEARCHES = frozenset({"startswith", "endswith", "split", "replace"})
# These only hand a value on, or ask whether it is empty. A call's arguments are checked when it is made.
_HANDED_ON: dict[type[nodes.Node], tuple[str, ...]] = {
    nodes.Assign: ("target", "node"),
    nodes.AssignBlock: ("target",),
    nodes.For: ("target", "test"),
    nodes.Macro: ("args", "defaults"),
    nodes.If: ("test",),
    nodes.CondExpr: ("test", "expr1", "expr2"),
    nodes.And: ("left", "right"),
    nodes.Or: ("left", "right"),
    nodes.Not: ("node",),
    nodes.List: ("items",),
    nodes.Tuple: ("items",),
    nodes.Pair: ("value",),
    nodes.Keyword: ("value",),
    nodes.Getattr: ("node",),
    nodes.Call: ("node", "args"),
}
_STATEMENTS = (
    *(nodes.Output, nodes.If, nodes.For, nodes.Break, nodes.Continue),
    *(nodes.Assign, nodes.AssignBlock, nodes.Macro, nodes.Scope),
)


@dataclass
class Trace:
    """What a template did with the placeholders of one conversation."""

    text: str = ""
    words: set[str] = field(default_factory=set)
    """What it searched the texts for."""
    copies: int = 0
    """How many times it joined or wrote one."""


_current: ContextVar[Trace] = ContextVar("trace")


def placeholder(number: int) -> str:
    return f"{EDGE}{number:0{_DIGITS}}{EDGE}"


def trace(template: Template, conversation: Conversation) -> Trace:
    """Renders a conversation of placeholders. Raises BadRecord if the template fails, or may look into one."""
    found = Trace()
    token = _current.set(found)
    try:
        found.text = replace(template, environment=_TracingEnvironment).render(conversation)
    finally:
        _current.reset(token)
    return found


def _require(condition: object) -> None:
    if not condition:
        raise jinja2.TemplateError("it may look into the text of a message")


def _is_text(value: Any) -> bool:
    """Whether the value is a string with a placeholder in it."""
    return isinstance(value, str) and EDGE in value


def _is_known(value: Any) -> bool:
    """Whether the value is the same whatever the placeholders stand for. Markup is not: it escapes what is added."""
    if isinstance(value, list | tuple):
        return all(map(_is_known, value))
    if isinstance(value, dict):
        return all(map(_is_known, value.items()))
    if type(value) is str:
        return EDGE not in value
    return value is None or isinstance(value, int | float | range | jinja2.Undefined)


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) is str and not value.strip())


def _note_search(text: str, word: Any) -> None:
    """Allows a search of one text for a word that cannot match white space, a placeholder or a marker."""
    core = text.strip()
    _require(len(core) == len(placeholder(0)))
    _require(type(word) is str and word.isascii() and word.split() == [word] and not word.isdecimal())
    _current.get().words.add(word)


# The checks of operands. Each takes the context, or jinja2 would run it ahead of time on a constant.
@jinja2.pass_context
def _known(context: Any, value: Any) -> Any:
    _require(_is_known(value))
    return value


@jinja2.pass_context
def _container(context: Any, value: Any) -> Any:
    _require(not _is_text(value))
    return value


@jinja2.pass_context
def _joined(context: Any, value: Any) -> Any:
    _require(type(value) is str or _is_known(value))
    if type(value) is str:
        _current.get().copies += value.count(EDGE) // 2
    return value


@jinja2.pass_context
def _equals(context: Any, left: Any, right: Any) -> Any:
    differ = (_is_text(left) and _is_blank(right)) or (_is_blank(left) and _is_text(right))
    _require(differ or _is_known([left, right]))
    return left == right


@jinja2.pass_context
def _is_in(context: Any, item: Any, whole: Any) -> bool:
    if _is_text(whole):
        _note_search(whole, item)
    else:
        _require(_is_known([item, list(whole) if type(whole) is dict else whole]))
    return item in whole


_CHECKS = {check.__name__: check for check in (_known, _container, _joined, _equals, _is_in)}
_COMPARISONS = {"eq": "_equals", "ne": "_equals", "in": "_is_in", "notin": "_is_in"}


class _TracingEnvironment(sandbox.LimitedEnvironment):
    """The sandbox, in which a render fails at any step that may depend on what a placeholder stands for."""

    def parse(self, source: str, name: str | None = None, filename: str | None = None) -> nodes.Template:
        self.filters.update(_CHECKS)
        tree = super().parse(source, name, filename)
        _add_checks(tree)
        tree.set_environment(self)
        return tree

    def call(self, context: Any, callee: Any, /, *arguments: Any, **named: Any) -> Any:
        method = getattr(callee, "__wrapped__", callee)  # the sandbox wraps `format`
        owner = getattr(method, "__self__", None)
        name = getattr(method, "__name__", "")
        given = [*arguments, *(value for key, value in named.items() if key not in ("_loop_vars", "_block_vars"))]
        if callee is Namespace:
            _require(_is_known(arguments))
        elif type(owner) is dict and name in ("get", "items", "keys", "values"):
            _require(_is_known(arguments[:1]))
        elif _is_text(owner) and name in _TRIMS:
            _require(all(map(_is_blank, given)))
        elif _is_text(owner) and name in _SEARCHES and arguments:
            _note_search(str(owner), arguments[0])
            _require(_is_known(given))
        elif type(callee) is not Macro:
            is_function = owner is not None or name in ("<lambda>", "dict")  # and no object that may hold a text
            _require(is_function and _is_known(given) and (_is_known(owner) or type(owner) is Budget))
        return super().call(context, callee, *arguments, **named)


def _add_checks(node: nodes.Node) -> nodes.Node:
    """Puts a check around each operand in the tree. Returns what takes the node's place."""
    _require(isinstance(node, _STATEMENTS) or not isinstance(node, nodes.Stmt))
    _require(not (isinstance(node, nodes.Filter) and (node.node is None or node.name == "random")))
    _require(not (isinstance(node, nodes.Tuple) and node.ctx != "load" and len(node.items) > _DIGITS))
    if isinstance(node, nodes.Compare) and len(node.ops) == 1 and node.ops[0].op in _COMPARISONS:
        (other,) = node.ops
        result = _filtered(_COMPARISONS[other.op], _add_checks(node.expr), _add_checks(other.expr))
        return nodes.Not(result, lineno=node.lineno) if other.op in ("ne", "notin") else result
    for name, value in list(node.iter_fields()):
        if isinstance(value, list):
            setattr(node, name, list(_checked(node, name, value)))
        elif isinstance(value, nodes.Node):
            setattr(node, name, next(_checked(node, name, [value])))
    return node


def _checked(parent: nodes.Node, name: str, children: list[nodes.Node]) -> Iterator[nodes.Node]:
    """The children in one field of a node, each with the check that this field needs."""
    check = _check_for(parent, name)
    for child in map(_add_checks, children):
        if isinstance(child, nodes.Keyword) and not isinstance(parent, nodes.Call):
            child.value = _filtered("_known", child.value)
        is_operand = isinstance(child, nodes.Expr) and not isinstance(child, nodes.Slice | nodes.TemplateData)
        yield _filtered(check, child) if check and is_operand else child


def _check_for(parent: nodes.Node, name: str) -> str | None:
    """The check for the operands in this field of a node. What is not listed here may hold no placeholder."""
    if name in _HANDED_ON.get(type(parent), ()):
        return None
    if isinstance(parent, nodes.Output | nodes.Add | nodes.Concat):
        return "_joined"
    if isinstance(parent, nodes.For):
        return "_container"
    if isinstance(parent, nodes.Getitem) and name == "node":
        return "_container"
    if isinstance(parent, nodes.Test) and name == "node" and parent.name in _TYPE_TESTS:
        return None
    if isinstance(parent, nodes.Filter) and name == "node":
        if parent.name == "default":
            return None
        if parent.name in ("trim", "string") and not (
            parent.args or parent.kwargs or parent.dyn_args or parent.dyn_kwargs
        ):
            return "_joined"
        if parent.name in _CONTAINER_FILTERS:
            return "_container"
    return "_known"


def _filtered(check: str, operand: nodes.Node, *others: nodes.Node) -> nodes.Filter:
    return nodes.Filter(operand, check, list(others), [], None, None, lineno=operand.lineno)
