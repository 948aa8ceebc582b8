"""Turns a conversation into a sample: its text, and the characters of it that are trained."""

import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from tokenloom.encode.chat import sandbox
from tokenloom.encode.chat.choice import choose
from tokenloom.encode.chat.messages import Conversation
from tokenloom.encode.chat.probe import Habits, probe
from tokenloom.encode.chat.spans import Turns, find_turns
from tokenloom.encode.chat.template import CLOSE, ESCAPE, OPEN, OTHER_TEMPLATE, Template
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.recipe import Source
from tokenloom.tokenizer import Tokenizer

# A template that asks for today's date gets this one unless the source sets `date`: batches may not depend on a clock.
DATE = datetime.date(2025, 1, 1)


@dataclass(frozen=True)
class Sample:
    text: str
    """Has ESCAPE inside each control string that is to stay text."""
    spans: list[tuple[int, int]]
    trains_end: bool
    """Whether an EOS that is added after the text is trained."""
    lost_reasoning: bool = False


def any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


class Renderer:
    def __init__(self, source: Source, tokenizer: Tokenizer, base: Path) -> None:
        choice = choose(source.template, tokenizer.definition, base)
        self.plain, self._all, self.notes = not choice.sources, source.loss == "all", list[str]()
        # A control token of one character has no inside to put an escape in.
        controls = [token for token in tokenizer.control_tokens if len(token) > 1 and source.special_tokens == "text"]
        self._controls = any_of(controls)
        self._answer_controls = any_of([token for token in controls if "think" not in token.lower()])
        first = tokenizer.named_tokens.get("bos_token", "") if tokenizer.adds_bos and source.bos is None else ""
        variables = tokenizer.named_tokens | {"first_token": first} | (source.template_args or {})
        self.habits: dict[str, Habits] = {}
        for use, text in choice.sources.items():
            try:
                sandbox.compiled(text)
                template = Template(choice.name, text, variables, source.date or DATE)
                self.habits[use] = probe(template, tuple(tokenizer.control_tokens))
            except (jinja2.TemplateError, RecursionError) as error:
                line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                raise TokenloomError(f"{choice.name}{line}: not a valid template ({error}). Mend it.") from None
            except BadRecord as error:
                if use == "default":
                    raise TokenloomError(f"on a plain conversation of two turns, {error}") from None
        if not self.plain:
            self.notes.append(f"Conversations are rendered with {choice.name}.")
            if self.habits["default"].ends_open and not source.eos:
                self.notes.append("The template puts no stop token after the last answer. Set eos to train one.")
            if "strftime_now" in choice.sources["default"] and source.date is None:
                self.notes.append(f"The template asks for today's date, and gets {DATE}. Set date for another.")

    def sample(self, conversation: Conversation, weighted: list[bool]) -> Sample:
        """`weighted` is false for the assistant's messages of weight 0, which even `loss: all` leaves out."""
        given, conversation = conversation, self._escaped(conversation)
        if self.plain:
            turns = _joined(conversation)
        else:
            use = "tool_use" if conversation.tools and "tool_use" in self.habits else "default"
            turns = find_turns(conversation, self.habits[use])
            if conversation is not given and "\\ufdd2" in turns.text:
                raise BadRecord(f"the template quotes a control string in a way that hides it. {OTHER_TEMPLATE}")
        if not self._all:
            spans = [span for number, span in turns.spans.items() if conversation.trained[number]]
            return Sample(turns.text, spans, any(conversation.trained[-1:]), turns.lost_reasoning)
        edges = [0, *(edge for number, span in turns.spans.items() if not weighted[number] for edge in span)]
        spans = list(zip(edges[::2], [*edges[1::2], len(turns.text)], strict=True))
        return Sample(turns.text, spans, len(weighted) - 1 not in turns.spans or weighted[-1], turns.lost_reasoning)

    def _escaped(self, conversation: Conversation) -> Conversation:
        everything = "\0".join(_strings([conversation.messages, conversation.tools, conversation.arguments], []))
        if not everything.isascii() and any(reserved in everything for reserved in (OPEN, CLOSE, ESCAPE)):
            raise BadRecord("the record holds one of U+FDD0 to U+FDD2, which are not characters. Remove it.")
        if not self._controls.search(everything):
            return conversation
        messages = [
            _escape(message, self._answer_controls if message["role"] == "assistant" else self._controls)
            for message in conversation.messages
        ]
        tools, arguments = _escape([conversation.tools, conversation.arguments], self._controls)
        return Conversation(messages, conversation.trained, tools, arguments)


def _strings(values: Iterable[Any], found: list[str]) -> list[str]:
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            _strings((*value, *value.values()), found)
        elif isinstance(value, list | tuple):
            _strings(value, found)
    return found


def _escape(value: Any, controls: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        while controls.search(value):  # one control string may lie inside another
            value = controls.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
        return value
    if isinstance(value, dict):
        return {_escape(key, controls): _escape(item, controls) for key, item in value.items()}
    return [_escape(item, controls) for item in value] if isinstance(value, list | tuple) else value


def _joined(conversation: Conversation) -> Turns:
    """For `template: none`: the texts end to end."""
    if conversation.tools or any(m.keys() & {"tool_calls", "reasoning_content"} for m in conversation.messages):
        raise BadRecord(f"template: none has no place for tools or reasoning. {OTHER_TEMPLATE}")
    spans, size = {}, 0
    for number, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            spans[number] = size, size + len(message["content"])
        size += len(message["content"])
    return Turns("".join(message["content"] for message in conversation.messages), spans, False)
