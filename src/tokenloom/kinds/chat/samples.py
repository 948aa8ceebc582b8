"""Turns a conversation into a sample: its text, and the characters of it that are trained."""

import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.kinds.chat import sandbox
from tokenloom.kinds.chat.choice import choose
from tokenloom.kinds.chat.messages import Conversation, Span
from tokenloom.kinds.chat.probe import Habits, is_tag, probe
from tokenloom.kinds.chat.spans import Turns, find_turns
from tokenloom.kinds.chat.template import CLOSE, ESCAPE, OPEN, OTHER_TEMPLATE, Template
from tokenloom.kinds.token_losses import any_of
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
    lost_reasoning: int | None = None
    """The last trained message whose reasoning the template left out."""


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
        self._closes_last_turn = False
        self.needs_eos, self.result_tags = False, tuple(tag for h in self.habits.values() for tag in h.result_tags)
        if not self.plain:
            self.notes.append(f"Conversations are rendered with {choice.name}.")
            if source.eos is None:
                self._settle_stop(choice.name, tokenizer)
            if "strftime_now" in choice.sources["default"] and source.date is None:
                self.notes.append(f"The template asks for today's date, and gets {DATE}. Set date for another.")

    def _settle_stop(self, template: str, tokenizer: Tokenizer) -> None:
        """Sees to it that every answer ends in a token at which generation can stop."""
        habits = self.habits["default"]
        tags = [stop for stop in habits.stops[-1:] if is_tag(stop)]
        if tags and tokenizer.eos_id is not None and len(tokenizer.encode(tags[0], True)) > 1 + _adds_space(tokenizer):
            raise TokenloomError(
                f"{template} ends an answer with {tags[0]}, and {tokenizer.definition.name} lacks the template's "
                "control tokens, so they would be trained as plain text, with no token to stop at. Use the tokenizer "
                "that the template was written for, or template: builtin. To train them as text all the same, set "
                "eos: true, which ends each conversation with the tokenizer's own stop, or eos: false."
            )
        if habits.ends_open and tags:
            self._closes_last_turn = True
            self.notes.append(
                f"The template has no stop after the last answer, so {tags[0]} is added, as after others."
            )
        elif habits.ends_open:
            self.needs_eos = tokenizer.eos_id is not None
            added = "so the tokenizer's EOS is added" if self.needs_eos else "and the tokenizer has no EOS. Set eos"
            self.notes.append(f"The template has no stop after the last answer, {added}.")

    def sample(self, conversation: Conversation, weighted: list[bool]) -> Sample:
        """`weighted` is false for the assistant's messages of weight 0, which even `loss: all` leaves out."""
        given, conversation = conversation, self._escaped(conversation)
        if self.plain:
            turns = _joined(conversation)
        else:
            habits = self.habits["tool_use" if conversation.tools and "tool_use" in self.habits else "default"]
            turns = find_turns(conversation, habits)
            if conversation is not given and "\\ufdd2" in turns.text:
                raise BadRecord(f"the template quotes a control string in a way that hides it. {OTHER_TEMPLATE}")
            turns = _closed(turns, conversation, habits) if self._closes_last_turn else turns
        weighed = [number for number in conversation.untrained if number in turns.spans]
        left_out = [span for number in weighed for span in _untrained(turns, conversation, number)]
        last = len(conversation.messages) - 1
        ends_untrained = any(stop == turns.spans[last][1] for _, stop in left_out) if last in turns.spans else False
        if not self._all:
            spans = [span for number, span in turns.spans.items() if conversation.trained[number]]
            trains_end = any(conversation.trained[-1:])
        else:
            left_out += [span for number, span in turns.spans.items() if not weighted[number]]
            spans = [(0, len(turns.text))]
            trains_end = len(weighted) - 1 not in turns.spans or weighted[-1]
        return Sample(turns.text, _without(spans, left_out), trains_end and not ends_untrained, turns.lost_reasoning)

    def _escaped(self, conversation: Conversation) -> Conversation:
        # No role, and neither of these two keys, is a control string.
        parts = [message["content"] if len(message) == 2 else message for message in conversation.messages]
        everything = "\0".join(_strings([*parts, conversation.tools, conversation.arguments or None], []))
        if not everything.isascii() and any(reserved in everything for reserved in (OPEN, CLOSE, ESCAPE)):
            raise BadRecord("the record holds one of U+FDD0 to U+FDD2, which are not characters. Remove it.")
        if not self._controls.search(everything):
            return conversation
        messages = [
            _escape(message, self._answer_controls if message["role"] == "assistant" else self._controls)
            for message in conversation.messages
        ]
        tools, arguments = _escape([conversation.tools, conversation.arguments], self._controls)
        return replace(conversation, messages=messages, tools=tools, arguments=arguments)


def _adds_space(tokenizer: Tokenizer) -> bool:
    """Whether it puts a token before a control token that starts a text."""
    return len(tokenizer.encode(tokenizer.named_tokens.get("eos_token", ""), True)) > 1


def _closed(turns: Turns, conversation: Conversation, habits: Habits) -> Turns:
    """For a template that ends a turn only with the next speaker's tag: that tag after the last answer too."""
    last = len(conversation.messages) - 1
    if last not in turns.spans:
        return turns
    stops = ("tool_calls" in conversation.messages[last] and habits.call_stops) or habits.stops
    text = turns.text if turns.text.endswith(stops) else turns.text + stops[0]
    return replace(turns, text=text, spans=turns.spans | {last: (turns.spans[last][0], len(text))})


def _untrained(turns: Turns, conversation: Conversation, number: int) -> list[Span]:
    """Where the blocks of weight 0 of one answer lie. If its last block is one, the stop goes with it."""
    message, (start, stop) = conversation.messages[number], turns.spans[number]
    content = message["content"]
    at = turns.text.rfind(content.strip(), start, stop)
    if at < 0:
        raise BadRecord(
            f"the template takes message {number + 1} apart, so its blocks cannot have weights. Weigh it whole."
        )
    # The blocks were measured before escapes went in, and the template may trim the content.
    places = [at for at, character in enumerate(content) if character != ESCAPE] + [len(content)]
    lead, size = len(content) - len(content.lstrip()), len(content.strip())
    spans = []
    for span in conversation.untrained[number]:
        first, end = (min(max(places[min(edge, len(places) - 1)] - lead, 0), size) for edge in span)
        spans.append((at + first, stop if end == size and "tool_calls" not in message else at + end))
    return spans


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    for first, end in holes:
        pieces = (piece for start, stop in spans for piece in ((start, min(stop, first)), (max(start, end), stop)))
        spans = [(start, stop) for start, stop in pieces if start < stop]
    return spans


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
    return Turns("".join(message["content"] for message in conversation.messages), spans, None)
