"""Renders a conversation as a sample: its text, and the character spans of it that are trained."""

import datetime
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.kinds.chat import sandbox
from tokenloom.kinds.chat.keys import ChatSource
from tokenloom.kinds.chat.messages import Conversation, Span
from tokenloom.kinds.chat.skeletons import WORTH_A_SKELETON, TurnFinder
from tokenloom.kinds.chat.template import CLOSE, ESCAPE, OPEN, OTHER_TEMPLATE, Template
from tokenloom.kinds.chat.template_probe import TurnFormat, is_tag, probe, tags_in
from tokenloom.kinds.chat.template_source import builtin, find_template
from tokenloom.kinds.chat.turn_spans import SHARED_ROLES, Turns, whole_answers
from tokenloom.kinds.chat.weights import Weighted, divide_spans, storable
from tokenloom.kinds.token_checks import any_of
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.added_tokens import with_tokens

# A template that asks for today's date gets this one unless the source sets `date`: batches may not depend on a clock.
DATE = datetime.date(2025, 1, 1)


@dataclass(slots=True)
class Sample:
    """A rendered conversation that is ready to be tokenized."""

    text: str
    """Has ESCAPE inside each control string that is to stay text."""
    spans: list[tuple[int, int]]
    """The characters that are trained."""
    trains_end: bool
    """Whether an EOS that is added after the text is trained."""
    answers: list[Span] = field(default_factory=list, kw_only=True)
    """For `overflow: turns`: spans that each end where a trained answer does."""
    ends_with_answer: bool = field(default=False, kw_only=True)
    own: list[Span] = field(default_factory=list, kw_only=True)
    """The characters that are no system prompt, list of tools or text of the template. Their starts rise."""
    lost_reasoning: int | None = None
    """The last trained message whose reasoning the template left out."""
    weights: list[float] | None = None
    """That of each span, and then that of an added EOS. None if all are 1."""


class Renderer:
    """Turns conversations into samples with a source's chat template, which it loads and probes once."""

    def __init__(self, source: ChatSource, tokenizer: Tokenizer, base: Path) -> None:
        choice = find_template(source.template, tokenizer.definition, base)
        self.plain = not choice.sources
        """Whether the source has `template: none`."""
        self._trains_all = source.loss == "all"
        self._finds_answers = source.overflow == "turns"
        self.notes: list[str] = []
        # A control token of one character has no inside to put an escape in.
        controls = [token for token in tokenizer.control_tokens if len(token) > 1 and source.special_tokens == "text"]
        self._controls = any_of(controls)
        # A search for one character is many times as fast as one for the pattern.
        self._control_starts = {token[0] for token in controls}
        self._answer_controls = any_of([token for token in controls if "think" not in token.lower()])
        first = tokenizer.named_tokens.get("bos_token", "") if tokenizer.adds_bos and source.bos is None else ""
        variables = tokenizer.named_tokens | {"first_token": first} | (source.template_args or {})
        self.turn_formats: dict[str, TurnFormat] = {}
        for use, text in choice.sources.items():
            try:
                sandbox.compiled(text, sandbox.LimitedEnvironment)
                template = Template(choice.name, text, variables, source.date or DATE)
                self.turn_formats[use] = probe(template, tuple(tokenizer.control_tokens))
            except (jinja2.TemplateError, RecursionError) as error:
                line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                raise TokenloomError(f"{choice.name}{line}: not a valid template ({error}). Mend it.") from None
            except BadRecord as error:
                if use == "default":
                    raise TokenloomError(f"on a plain conversation of two turns, {error}") from None
        self._find_turns = {use: TurnFinder(each) for use, each in self.turn_formats.items()}
        self.closes_last_turn = False
        self.needs_eos = False
        self.result_tags = tuple(tag for each in self.turn_formats.values() for tag in each.result_tags)
        if not self.plain:
            self.notes.append(f"Conversations are rendered with {choice.name}.")
            if source.eos is None:
                self._ensure_stop(choice.name, tokenizer)
            if "strftime_now" in choice.sources["default"] and source.date is None:
                self.notes.append(f"The template asks for today's date, and gets {DATE}. Set date for another.")

    def _ensure_stop(self, template: str, tokenizer: Tokenizer) -> None:
        """Makes sure that every answer ends in a token at which generation can stop, or refuses."""
        turn_format = self.turn_formats["default"]
        tags = [stop for stop in turn_format.stops[-1:] if is_tag(stop)]
        if tags and _lacks(tokenizer, tags[0]):
            if turn_format.template.source != builtin().sources["default"]:
                raise TokenloomError(_missing_tags_message(turn_format, tokenizer))
            # This one is the default, and has to work with any tokenizer.
            self.notes.append(
                f"The tokenizer has no EOS, so answers end with the text {tags[0]}. Stop generating at that text."
                + _advise_adding(tags, tokenizer)
            )
        if turn_format.ends_open and tags:
            self.closes_last_turn = True
            self.notes.append(
                f"The template has no stop after the last answer, so {tags[0]} is added, as after others."
            )
        elif turn_format.ends_open:
            self.needs_eos = tokenizer.eos_id is not None
            added = "so the tokenizer's EOS is added" if self.needs_eos else "and the tokenizer has no EOS. Set eos"
            self.notes.append(f"The template has no stop after the last answer, {added}.")

    def sample(self, conversation: Conversation, weighted: list[bool]) -> Sample:
        """Renders the conversation, and finds the spans that are trained.

        `weighted` is false for the assistant's messages of weight 0, which even `loss: all` leaves out.
        """
        given = conversation
        conversation = self._escaped(conversation)
        if self.plain:
            turns = _render_plain(conversation)
        else:
            use = "tool_use" if conversation.tools and "tool_use" in self.turn_formats else "default"
            turn_format = self.turn_formats[use]
            turns = self._find_turns[use](conversation)
            if conversation is not given and "\\ufdd2" in turns.text:
                raise BadRecord(f"the template quotes a control string in a way that hides it. {OTHER_TEMPLATE}")
            if self.closes_last_turn:
                turns = _with_final_stop(turns, conversation, turn_format)

        spans, trains_end = self._trained_spans(turns, conversation, weighted)
        sample = Sample(turns.text, spans, trains_end, turns.lost_reasoning, own=turns.own)
        if self._finds_answers:
            answers = whole_answers(turns, conversation)
            last = turns.spans.get(len(conversation.messages) - 1)
            sample = replace(sample, answers=answers, ends_with_answer=last in answers[-1:])
        return _with_weights(sample, turns, conversation) if conversation.has_weights else sample

    def has_skeleton(self, conversation: Conversation) -> bool:
        """Whether conversations like this one are joined from a skeleton, and need no render."""
        return not self.plain and self._find_turns["default"].from_skeleton(conversation, WORTH_A_SKELETON) is not None

    def _trained_spans(self, turns: Turns, conversation: Conversation, weighted: list[bool]) -> tuple[list[Span], bool]:
        """The characters that are trained, and whether an EOS after them would be."""
        trained = conversation.trained
        spans = [span for number, span in turns.spans.items() if trained[number]]
        trains_end = any(trained[-1:])
        if not (conversation.untrained or self._trains_all):
            return spans, trains_end
        # Blocks of weight 0 are cut out of their turns, and with `loss: all` so are whole turns of weight 0.
        weighed = [number for number in conversation.untrained if number in turns.spans]
        left_out = [
            span for at in weighed for span in _block_spans(turns, conversation, at, conversation.untrained[at])
        ]
        last = len(conversation.messages) - 1
        ends_untrained = any(stop == turns.spans[last][1] for _, stop in left_out) if last in turns.spans else False
        if self._trains_all:
            left_out += [span for number, span in turns.spans.items() if not weighted[number]]
            left_out += [span for number, span in turns.others.items() if not conversation.other_weights[number]]
            ends_untrained |= conversation.other_weights.get(last) == 0
            spans = [(0, len(turns.text))]
            trains_end = len(weighted) - 1 not in turns.spans or weighted[-1]
        return _subtract_spans(spans, left_out), trains_end and not ends_untrained

    def _escaped(self, conversation: Conversation) -> Conversation:
        """The conversation with ESCAPE inside each control string. The same object if it has none."""
        # Of a message with only a role and a content, only the content can hold one.
        strings = [message["content"] for message in conversation.messages if len(message) == 2]
        if len(strings) < len(conversation.messages) or conversation.tools or conversation.arguments:
            others = [message for message in conversation.messages if len(message) != 2]
            _collect_strings([*others, conversation.tools, conversation.arguments], strings)
        everything = "\0".join(strings)
        if OPEN in everything or CLOSE in everything or ESCAPE in everything:
            raise BadRecord("the record holds one of U+FDD0 to U+FDD2, which are not characters. Remove it.")
        if not (any(map(everything.__contains__, self._control_starts)) and self._controls.search(everything)):
            return conversation
        messages = [
            _escape(message, self._answer_controls if message["role"] == "assistant" else self._controls)
            for message in conversation.messages
        ]
        tools, arguments = _escape([conversation.tools, conversation.arguments], self._controls)
        return replace(conversation, messages=messages, tools=tools, arguments=arguments)


def _missing_tags_message(turn_format: TurnFormat, tokenizer: Tokenizer) -> str:
    written = tags_in(" ".join([turn_format.example, *turn_format.stops, *turn_format.call_stops]))
    adding = _advise_adding([tag for tag in written if _lacks(tokenizer, tag)], tokenizer)
    as_text = "eos: false"
    if tokenizer.eos_id is not None:
        as_text = "eos: true, which ends each conversation with the tokenizer's own stop, or eos: false"
    return (
        f"{turn_format.template.name} ends an answer with {turn_format.stops[-1]}, and {tokenizer.definition.name} "
        "lacks the template's control tokens, so they would be trained as plain text, with no token to stop at."
        f"{adding} You can use the tokenizer that the template was written for, or template: builtin. To train them as "
        f"text all the same, set {as_text}."
    )


def _advise_adding(tags: list[str], tokenizer: Tokenizer) -> str:
    """The sentence with the `add_tokens` line for these tags. Empty for a tokenizer that cannot take them."""
    try:
        with_tokens(tokenizer.definition, tags)
    except TokenloomError:
        return ""
    listed = json.dumps(tags, ensure_ascii=False)
    return f" To add what is missing, put add_tokens: {listed} beside tokenizer, after any that it lists already."


def _lacks(tokenizer: Tokenizer, tag: str) -> bool:
    return tag not in tokenizer.control_tokens and len(tokenizer.encode(tag, True)) > 1 + _adds_space(tokenizer)


def _adds_space(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer puts a token, such as a space, before a control token that starts a text."""
    return len(tokenizer.encode(tokenizer.named_tokens.get("eos_token", ""), True)) > 1


def _with_final_stop(turns: Turns, conversation: Conversation, turn_format: TurnFormat) -> Turns:
    """Adds the stop after the last answer, for a template that ends a turn only with the next speaker's tag."""
    last = len(conversation.messages) - 1
    if last not in turns.spans:
        return turns
    stops = ("tool_calls" in conversation.messages[last] and turn_format.call_stops) or turn_format.stops
    text = turns.text if turns.text.endswith(stops) else turns.text + stops[0]
    return replace(turns, text=text, spans=turns.spans | {last: (turns.spans[last][0], len(text))})


def _with_weights(sample: Sample, turns: Turns, conversation: Conversation) -> Sample:
    """Divides a sample's spans by weight, which is the product of the record's, the turn's and the block's."""
    factors: list[Weighted] = [(*span, conversation.other_weights[number]) for number, span in turns.others.items()]
    for number, span in turns.spans.items():
        if number in conversation.turn_weights:
            factors.append((*span, conversation.turn_weights[number]))
        if blocks := conversation.block_weights.get(number):
            # A blank block at the end would take the stop from the text before it.
            length = len(conversation.messages[number]["content"].replace(ESCAPE, "").rstrip())
            blocks = [block for block in blocks if block[0] < length]
            places = _block_spans(turns, conversation, number, [block[:2] for block in blocks])
            factors += [(*place, block[2]) for place, block in zip(places, blocks, strict=True)]
    parts = divide_spans(sample.spans, factors, conversation.weight)
    # An added EOS is the stop of the last answer.
    last = (turns.others | turns.spans).get(len(conversation.messages) - 1, (0, 0))
    at_end = [weight for start, _, weight in parts if last[0] <= start < last[1]] or [storable(conversation.weight)]
    return replace(sample, spans=[part[:2] for part in parts], weights=[*(part[2] for part in parts), at_end[-1]])


def _block_spans(turns: Turns, conversation: Conversation, number: int, blocks: list[Span]) -> list[Span]:
    """Where these blocks of one answer lie in the text. The stop goes with the answer's last block."""
    message = conversation.messages[number]
    start, stop = turns.spans[number]
    content = message["content"]
    at = turns.text.rfind(content.strip(), start, stop)
    if at < 0:
        raise BadRecord(
            f"the template takes message {number + 1} apart, so its blocks cannot have weights. Weigh it whole."
        )
    # The blocks were measured before escapes went in, and the template may trim the content.
    places = [at for at, character in enumerate(content) if character != ESCAPE] + [len(content)]
    lead = len(content) - len(content.lstrip())
    size = len(content.strip())
    # White space that the template kept belongs to its block. At the end it goes with the stop, unless a call follows.
    if "tool_calls" in message and turns.text.startswith(content[lead:], at, stop):
        size = len(content) - lead
    if turns.text.endswith(content[:lead], start, at):
        at, size, lead = at - lead, size + lead, 0
    spans = []
    for span in blocks:
        first, end = (min(max(places[min(edge, len(places) - 1)] - lead, 0), size) for edge in span)
        spans.append((at + first, stop if end == size and "tool_calls" not in message else at + end))
    return spans


def _subtract_spans(spans: list[Span], holes: list[Span]) -> list[Span]:
    """The spans with the holes cut out."""
    for first, end in holes:
        pieces = (piece for start, stop in spans for piece in ((start, min(stop, first)), (max(start, end), stop)))
        spans = [(start, stop) for start, stop in pieces if start < stop]
    return spans


def _collect_strings(values: Iterable[Any], found: list[str]) -> list[str]:
    """Appends all strings in these nested values to `found`, keys included, and returns it."""
    for value in values:
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            _collect_strings((*value, *value.values()), found)
        elif isinstance(value, list | tuple):
            _collect_strings(value, found)
    return found


def _escape(value: Any, controls: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        while controls.search(value):  # one control string may lie inside another
            value = controls.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
        return value
    if isinstance(value, dict):
        return {_escape(key, controls): _escape(item, controls) for key, item in value.items()}
    return [_escape(item, controls) for item in value] if isinstance(value, list | tuple) else value


def _render_plain(conversation: Conversation) -> Turns:
    """Renders for `template: none`: the messages' texts end to end."""
    if conversation.tools or any(m.keys() & {"tool_calls", "reasoning_content"} for m in conversation.messages):
        raise BadRecord(f"template: none has no place for tools or reasoning. {OTHER_TEMPLATE}")
    spans = {}
    others = {}
    own = []
    size = 0
    for number, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            spans[number] = size, size + len(message["content"])
        elif number in conversation.other_weights:
            others[number] = size, size + len(message["content"])
        if message["role"] not in SHARED_ROLES:
            own.append((size, size + len(message["content"])))
        size += len(message["content"])
    return Turns("".join(message["content"] for message in conversation.messages), spans, None, others, own)
