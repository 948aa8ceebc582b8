"""Finds an answer that a prompt gives away, and options that it lacks."""

import re
from collections.abc import Iterator
from typing import Any

from tokenloom.kinds.chat.prompt_parts import is_whole_sample
from tokenloom.kinds.unused_fields import FIRST_VALUES, words_of
from tokenloom.read.names import squashed

_OPTION_LISTS = frozenset({"choices", "options", "candidates", "endings", "alternatives", "distractors"})
_ONE_OPTION = re.compile(
    r"(|(?:answer)?(?:option|choice)|answer|ans|opt?|sol|ending|candidate|alternative|distractor)([a-j]|\d)"
)
_CLOSING = " \t\r\n.!*$)]\"'`"


def _spellings(value: Any, depth: int = 3) -> Iterator[str]:
    """The texts and numbers in a value, as a prompt would write them."""
    if isinstance(value, str | int | float):
        yield str(value)
        if isinstance(value, float) and value.is_integer():
            yield str(int(value))
    elif isinstance(value, dict | list | tuple) and depth:
        for item in list(value.values() if isinstance(value, dict) else value)[:FIRST_VALUES]:
            yield from _spellings(item, depth - 1)


def ends_with_answer(prompt: str, answer: Any) -> bool:
    """Whether the prompt ends with a label such as "Answer:", and then a text or a number that `answer` holds."""
    prompt = prompt.lower()
    return any(
        is_whole_sample(prompt, text) or is_whole_sample(prompt.rstrip(_CLOSING), text.rstrip(_CLOSING))
        for text in map(str.lower, _spellings(answer))
    )


def option_fields(record: dict[str, Any]) -> list[str]:
    """The fields with a question's options: lists such as `answer_choices`, and series such as `A` and `B`."""
    lists = []
    series: dict[str, list[str]] = {}
    for name, value in record.items():
        words = words_of(name)
        if match := _ONE_OPTION.fullmatch(squashed(name)):
            series.setdefault(match[1], []).append(name)
        elif _OPTION_LISTS.intersection(words[-1:]) and "correct" not in words and isinstance(value, str | list | dict):
            lists.append(name)
    return lists + [name for names in series.values() if len(names) > 1 for name in names]


def lacks(prompt: str, options: Any) -> bool:
    """Whether any of the options is missing from the prompt."""
    prompt = "".join(prompt.split())
    return any("".join(text.removesuffix(".0").split()) not in prompt for text in _spellings(options))
