"""Renders a few made-up conversations, to learn how a chat template opens and ends an assistant's turn."""

import contextlib
import itertools
import re
from dataclasses import dataclass, replace

from tokenloom.errors import BadRecord
from tokenloom.kinds.chat.messages import Conversation, Message
from tokenloom.kinds.chat.template import MarkedText, Template

# Text is compared in units, so that "<think>" and "</think>" have nothing in common.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,40}\]"
_ENDING = re.compile("end|eo[mst]", re.IGNORECASE)
_FIRST = "Probe answer one"
_LAST = "Probe answer two"
_VALUE = "probevalue"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool", "parameters": _PARAMETERS}}]
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"key": _VALUE}}}
_ANSWERS_WITH_REASONING: tuple[Message, ...] = (
    {"role": "assistant", "content": _LAST, "reasoning_content": "Probe thought", "thinking": "Probe thought"},
    {"role": "assistant", "content": f"<think>\nProbe thought\n</think>\n\n{_LAST}"},
)


@dataclass(frozen=True)
class Opening:
    """What the template writes before the assistant speaks: `always`, then in some turns the `optional` units."""

    always: str
    optional: tuple[str, ...]


@dataclass(frozen=True)
class TurnFormat:
    """What probing found out about a template: the text that it writes around an assistant's turn."""

    template: Template
    """Set to the form of messages that it turned out to take."""
    after: dict[str, Opening]
    """By the role before it, "user" or "tool": the opening of an answer, from the end of that message's text."""
    header: Opening
    """The generation prompt alone."""
    stops: tuple[str, ...]
    """The texts that can end an answer."""
    call_stops: tuple[str, ...]
    """The texts that can also end a turn with tool calls."""
    ends_open: bool
    """Whether nothing follows the last answer, so that nothing teaches a model to stop."""
    example: str
    """A plain conversation as it renders it."""
    result_tags: tuple[str, ...]
    """The names of the tags that it puts around a tool's result."""


def is_tag(text: str) -> bool:
    """Whether the text is spelled like a control token, such as <|im_end|> or [/INST]."""
    return bool(re.fullmatch(_TAG, text))


def tags_in(text: str) -> list[str]:
    """The distinct parts of the text that are spelled like control tokens, in their order."""
    return list(dict.fromkeys(found[0] for found in re.finditer(_TAG, text)))


def _chat(*messages: tuple[str, str] | Message, tools: bool = False) -> Conversation:
    listed = [m if isinstance(m, dict) else {"role": m[0], "content": m[1]} for m in messages]
    return Conversation(listed, [False] * len(listed), _TOOLS if tools else None)


def probe(template: Template, controls: tuple[str, ...]) -> TurnFormat:
    """Learns a template's turn format. `controls` are the tokenizer's control tokens.

    Raises BadRecord for a template that cannot render even a plain conversation.
    """
    named = [re.escape(token) for token in sorted(controls, key=len, reverse=True) if not re.fullmatch(_TAG, token)]
    tag = re.compile("|".join([*named, _TAG]))
    unit = re.compile(rf"{tag.pattern}|\w+|.", re.DOTALL)

    # 1. Render a plain conversation, with contents as strings or else as typed blocks.
    plain = _chat(("user", "Probe one"), ("assistant", _FIRST), ("user", "Probe two"), ("assistant", _LAST))
    try:
        marked = _mark_plain_chat(template, plain)
    except BadRecord as error:
        template = replace(template, blocks=True)
        try:
            marked = _mark_plain_chat(template, plain)
        except BadRecord:
            raise error from None

    def opening(prompt: str, *gaps: str) -> Opening:
        """Splits a generation prompt into the start that all these gaps share, and the rest."""
        units = unit.findall(prompt)
        shared = min(len(_common_prefix(units, unit.findall(gap))) for gap in gaps)
        return Opening("".join(units[:shared]), tuple(units[shared:]))

    # 2. Find how an answer to a user opens.
    asked = template.mark(plain.upto(3), prompt=True)
    gaps = _gap(marked, 0), _gap(marked, 2)
    # A generation prompt may shut out reasoning, and then an answer that has some opens differently.
    reasoning_gaps = [
        gap
        for answer in _ANSWERS_WITH_REASONING
        for gap in _gap_if_accepted(template, _chat(("user", "Probe"), answer), 0)
    ]
    after = {"user": opening(_gap(asked, 2), *gaps, *reasoning_gaps)}
    # The header is what remains of that once the user's turn is closed, as it is at the end or before another.
    units = unit.findall(after["user"].always)
    closings = (
        gap for questions in (1, 2) for gap in _gap_if_accepted(template, _chat(*[("user", "Probe")] * questions), 0)
    )
    rests = ("".join(units[len(_common_prefix(units, unit.findall(closing))) :]) for closing in closings)
    header = Opening(next(filter(None, rests), ""), after["user"].optional)

    # 3. Find how an answer ends, in the middle of a conversation and at its end.
    between = gaps[0].rpartition(_FIRST)[2]
    last = gaps[1].rpartition(_LAST)[2]
    stops = _stops(unit.findall(between), unit.findall(last), tag)
    ends_open = not last.strip()
    call_stops = []

    # 4. Find the form in which the template takes tool calls, and how a call ends.
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = {"role": "tool", "content": "Probe result", "name": "probe", "tool_call_id": _CALL["id"]}
    used = _chat(("user", "Probe one"), call, result, ("assistant", _LAST), tools=True)
    for strings, null in itertools.product((False, True), repeat=2):
        candidate = replace(template, string_arguments=strings, null_content=null)
        with contextlib.suppress(BadRecord):
            marked_use = candidate.mark(used)
            if _VALUE in _gap(marked_use, 0):
                template = candidate
                tails = _gap(marked_use, 0), _gap(template.mark(used.upto(2)), 0)
                going_on, ending = (tag.findall(tail.rpartition(_VALUE)[2]) for tail in tails)
                # Where answers end only with the next speaker's tag, calls do too.
                call_stops = going_on[len(ending) :][:1] if ends_open else ending[-1:]
                break

    # 5. Find how an answer to a tool's result opens, and the tags around that result.
    result_tags: list[str] = []
    for chat in (used, _chat(("user", "Probe one"), ("assistant", _FIRST), result, ("assistant", _LAST))):
        with contextlib.suppress(BadRecord):
            prompt = _gap(template.mark(chat.upto(3), prompt=True), 2)
            answered = (replace(chat, messages=[*chat.messages[:3], answer]) for answer in _ANSWERS_WITH_REASONING)
            reasoning_gaps = [gap for other in answered for gap in _gap_if_accepted(template, other, 2)]
            result_tags = re.findall(r"<(\w+)>\s*Probe result\s*</\1>", template.render(chat))
            after["tool"] = opening(prompt, _gap(template.mark(chat), 2), *reasoning_gaps)
            break
    return TurnFormat(template, after, header, stops, tuple(call_stops), ends_open, marked.text, tuple(result_tags))


def _mark_plain_chat(template: Template, chat: Conversation) -> MarkedText:
    """Renders the plain probe conversation, and checks that each answer follows its question."""
    marked = template.mark(chat)
    if _FIRST not in _gap(marked, 0) or _LAST not in _gap(marked, 2):
        raise BadRecord(f"{template.name} does not write each answer after its question. Set another template.")
    return marked


def _gap(marked: MarkedText, number: int) -> str:
    """The text from the end of marked message `number` to the start of the next marked one."""
    end = marked.places[number][1]
    return marked.text[end : next((start for start in marked.starts if start >= end), None)]


def _gap_if_accepted(template: Template, chat: Conversation, number: int) -> list[str]:
    """That gap as a list of one, or an empty list if the template refuses the conversation."""
    try:
        return [_gap(template.mark(chat), number)]
    except BadRecord:
        return []


def _common_prefix(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _stops(between: list[str], last: list[str], tag: re.Pattern[str]) -> tuple[str, ...]:
    """The texts that end an answer, from the units that follow one `between` turns and the `last` one."""
    common = _common_prefix(between, last)
    for at, text in enumerate(common):
        if tag.fullmatch(text):
            more = itertools.takewhile(lambda text: tag.fullmatch(text) and _ENDING.search(text), common[at + 1 :])
            return (text + "".join(more), text)
    firsts = [next((text for text in units if not text.isspace()), "") for units in (between, last)]
    if tags := tuple(text for text in firsts if tag.fullmatch(text)):
        return tags
    return tuple(filter(None, ["".join(common) or "".join(itertools.takewhile(str.isspace, between))]))
