"""Finds what an assistant's calls say in the markup that a template puts around them."""

import json
from collections.abc import Iterator
from typing import Any

from tokenloom.kinds.chat.messages import Message, Span


def call_spans(text: str, start: int, stop: int, calls: list[Message]) -> list[Span]:
    """Where the calls' names, keys and values lie in text[start:stop]. All of it, if the template changed one."""
    spans = []
    cursor = start
    for call in calls:
        for leaf in _leaves([call["function"]["name"], call["function"]["arguments"]]):
            # Most templates keep the order of the arguments, and some sort them.
            span = _find(text, cursor, stop, leaf) or _find(text, start, stop, leaf)
            if span is None:
                return [(start, stop)]
            spans.append(span)
            cursor = span[1]
    return spans


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif value is not None and value != "":
        yield value


def _find(text: str, start: int, stop: int, leaf: Any) -> Span | None:
    """The first place of a value, as Python or JSON writes it, that is not inside a word."""
    for spelling in (str(leaf), json.dumps(leaf, ensure_ascii=False, default=str).removeprefix('"').removesuffix('"')):
        at = text.find(spelling, start, stop)
        while at >= 0:
            end = at + len(spelling)
            if not (_is_inside_word(text, at) or _is_inside_word(text, end)):
                return at, end
            at = text.find(spelling, at + 1, stop)
    return None


def _is_inside_word(text: str, place: int) -> bool:
    around = text[max(0, place - 1) : place + 1]
    return len(around) == 2 and around.isascii() and around.isalnum()
