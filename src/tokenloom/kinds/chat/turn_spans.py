"""Finds the assistant's turns in a rendered conversation, and checks that the template lost nothing.

Only the text of the others is marked, because templates take an assistant's text apart. A turn lies in the gap after a
marked text: from the end of the generation prompt, through the first stop after all that the assistant said.
"""

import bisect
import json
from dataclasses import dataclass, replace

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds.chat.call_spans import call_spans
from tokenloom.kinds.chat.messages import Conversation, Message, split_reasoning
from tokenloom.kinds.chat.template import OTHER_TEMPLATE, MarkedText
from tokenloom.kinds.chat.template_probe import Opening, TurnFormat

SHARED_ROLES = ("system", "developer")
"""What these say is the same in many conversations."""
_WITH_TOOLS = "Set template to one that has tools, such as template: builtin."


@dataclass(slots=True)
class Turns:
    """A rendered conversation, and where the assistant's turns lie in it."""

    text: str
    spans: dict[int, tuple[int, int]]
    """The characters of each assistant's message, by its number."""
    lost_reasoning: int | None
    """The last earlier turn that is trained and whose reasoning the template left out."""
    others: dict[int, tuple[int, int]]
    """The characters of each message in the conversation's `other_weights`, with the stop that follows it."""
    own: list[tuple[int, int]]
    """The characters of what the user, the assistant and the tools said, in rising order."""


def find_turns(conversation: Conversation, turn_format: TurnFormat) -> Turns:
    """Renders a conversation and locates each assistant's turn. Raises BadRecord if the template loses text."""
    marked = turn_format.template.mark(conversation)
    name = turn_format.template.name
    text = marked.text
    messages = conversation.messages
    if conversation.tools and not _has_tools(conversation, turn_format, marked):
        raise BadRecord(f"{name} drops the tools. {_WITH_TOOLS}")
    spans: dict[int, tuple[int, int]] = {}
    own = [place for number, place in marked.places.items() if messages[number]["role"] not in SHARED_ROLES]
    cursor = 0  # the end of the last text that was located
    lost = None
    deferred = ""  # the text of an earlier answer that the template has yet to write
    for number, message in enumerate(messages):
        if number in marked.places and number + 1 not in marked.places:
            cursor = marked.places[number][1]
        if message["role"] != "assistant":
            continue

        # 1. The turn lies before `limit`, the next marked text, and starts after the generation prompt.
        # An empty message just before starts at the cursor too, and is not the next marked text.
        follows_empty = marked.places.get(number - 1, (0, 1))[0] == cursor
        following = bisect.bisect_left(marked.starts, cursor + 1 if follows_empty else cursor)
        limit = marked.starts[following] if following < len(marked.starts) else len(text)
        start = None
        if number - 1 in marked.places:
            start = start_after_prompt(text, cursor, limit, messages[number - 1], turn_format)
        if start is None:
            start = _start_after_header(
                text, cursor, limit, _answer_start(conversation, number, turn_format), turn_format
            )
        if start is None:
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) starts. {OTHER_TEMPLATE}")
        # A turn may lack a stop before a system message or a second answer.
        next_role = messages[number + 1]["role"] if number + 1 < len(messages) else None
        may_run_on = not turn_format.stops or next_role in ("system", "developer")
        if (
            next_role == "assistant"
            and (place := _answer_start(conversation, number + 1, turn_format))
            and start <= place < limit
        ):
            limit = place
            may_run_on = True

        # 2. Its reasoning, its text and its calls must all be there.
        finder = _PartFinder(text, start, limit, deferred)
        reasoning, answer = split_reasoning(message)
        if reasoning and not finder.find_text(reasoning) and conversation.trained[number]:
            if next_role is None:
                raise BadRecord(
                    f"{name} drops the reasoning of message {number + 1}. Set template to one that has reasoning, such "
                    "as template: builtin, or set reasoning: drop."
                )
            lost = number
        # Some templates write the text that goes with a call after the tool's result, in the next turn.
        deferred = "" if finder.find_text(answer) else answer
        calls = message.get("tool_calls", ())
        if not finder.found_deferred or (deferred and not (calls and _same_weight_follows(conversation, number))):
            raise BadRecord(f"{name} drops or changes the text of an assistant's message. {OTHER_TEMPLATE}")
        for call in calls:
            if not finder.find_call(call["function"], turn_format.stops):
                called = printable(call["function"]["name"][:60])
                raise BadRecord(f'{name} drops the call of "{called}" in message {number + 1}. {_WITH_TOOLS}')

        # 3. It ends with the first stop after the last of these.
        stop = _stop_end(text, finder.end, limit, turn_format, bool(calls))
        if stop is None and limit < len(text) and (calls or not may_run_on):
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) ends. {OTHER_TEMPLATE}")
        cursor = stop or (limit if limit == len(text) else finder.end)
        spans[number] = start, cursor
        own += finder.texts
        if calls:
            stops = (*turn_format.stops, *turn_format.call_stops)
            ending = max((len(each) for each in stops if text.endswith(each, 0, cursor)), default=0)
            own += call_spans(text, finder.first_call, cursor - ending, calls)
    others = _other_spans(conversation, turn_format, marked) if conversation.other_weights else {}
    return Turns(text, spans, lost, others, sorted(own))


def _other_spans(conversation: Conversation, turn_format: TurnFormat, marked: MarkedText) -> dict[int, tuple[int, int]]:
    """Where the weighted messages of others than the assistant lie, with the white space that the template kept."""
    spans = {}
    for number in conversation.other_weights.keys() & marked.places.keys():
        start, stop = marked.places[number]
        content = conversation.messages[number]["content"]
        lead, trail = content[: len(content) - len(content.lstrip())], content[len(content.rstrip()) :]
        start -= len(lead) if marked.text.endswith(lead, 0, start) else 0
        stop += len(trail) if marked.text.startswith(trail, stop) else 0
        stop += max((len(end) for end in turn_format.stops if marked.text.startswith(end, stop)), default=0)
        spans[number] = start, stop
    return spans


def _has_tools(conversation: Conversation, turn_format: TurnFormat, marked: MarkedText) -> bool:
    """Whether the template wrote the list of tools: each name is there, and the text differs without them."""
    for tool in conversation.tools or ():
        label = (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")
        if isinstance(label, str) and not _outside_marks(marked, label):
            return False
    try:  # the names may come from the calls alone
        return turn_format.template.render(replace(conversation, tools=None)) != marked.text
    except BadRecord:
        return True


def _outside_marks(marked: MarkedText, word: str) -> bool:
    """Whether the template wrote this word somewhere outside the marked texts."""
    inside = sum(marked.text.count(word, start, stop) for start, stop in marked.places.values())
    return marked.text.count(word) > inside or (json.dumps(word) in marked.text and not word.isascii())


def _same_weight_follows(conversation: Conversation, number: int) -> bool:
    """Whether the next message, tools' results aside, is an answer with the same weight as this one."""
    later = range(number + 1, len(conversation.messages))
    after = next((at for at in later if conversation.messages[at]["role"] != "tool"), None)
    if after is None or conversation.messages[after]["role"] != "assistant":
        return False
    return conversation.weight_of(after) == conversation.weight_of(number)


def start_after_prompt(text: str, cursor: int, limit: int, before: Message, turn_format: TurnFormat) -> int | None:
    """Where an answer to a user or a tool starts."""
    if opening := turn_format.after.get(before["role"]):
        if not before["content"][-1:].isspace() and text.startswith(opening.always, cursor, limit):  # as a rule
            return _opening_end(opening, text, cursor, limit)
        # The white space at the end of a message lies outside its markers, and may have been trimmed or quoted.
        space = before["content"][len(before["content"].rstrip()) :]
        for skipped in (space, "", json.dumps(space)[1:-1]):
            if text.startswith(skipped + opening.always, cursor, limit):
                return _opening_end(opening, text, cursor + len(skipped), limit)
    return None


def _start_after_header(text: str, cursor: int, limit: int, place: int | None, turn_format: TurnFormat) -> int | None:
    """Where any other answer starts. Its `place`, if known, keeps a header that is only quoted from counting."""
    header = turn_format.header.always
    if place is not None and cursor <= place < limit:
        found = text.rfind(header, cursor, place) if header else -1
        return place if found < 0 else _opening_end(turn_format.header, text, found, place)
    found = text.find(header, cursor, limit) if header else -1
    if found < 0 and cursor and text.endswith(turn_format.stops, 0, cursor) and not header:
        return cursor
    return None if found < 0 else _opening_end(turn_format.header, text, found, limit)


def _answer_start(conversation: Conversation, number: int, turn_format: TurnFormat) -> int | None:
    """Where the text of an answer starts, if that is all it has and the template takes markers around it."""
    message = conversation.messages[number]
    if "tool_calls" in message or split_reasoning(message) != ("", message["content"].strip()):
        return None
    try:
        return turn_format.template.mark(conversation, answer=number).places[number][0]
    except (BadRecord, KeyError):
        return None


def _opening_end(opening: Opening, text: str, found: int, limit: int) -> int:
    """Where the opening that starts at `found` ends, with as many of its optional units as are there."""
    start = found + len(opening.always)
    for unit in opening.optional:
        if not text.startswith(unit, start, limit):
            break
        start += len(unit)
    return start


def _stop_end(text: str, start: int, limit: int, turn_format: TurnFormat, calls: bool) -> int | None:
    """The end of the first stop in text[start:limit], or None. Of two at one place, the longer counts."""
    if turn_format.stops and text.startswith(longest := max(turn_format.stops, key=len), start, limit):  # as a rule
        return start + len(longest)
    for stops in (turn_format.stops, turn_format.call_stops if calls else ()):
        if found := [(at, -len(stop)) for stop in stops if (at := text.find(stop, start, limit)) >= 0]:
            at, length = min(found)
            return at - length
    return None


class _PartFinder:
    """Finds the parts of one assistant's message in text[start:limit]. `end` is where the furthest one ends."""

    def __init__(self, text: str, start: int, limit: int, deferred: str) -> None:
        self._text = text
        self._start = start
        self._limit = limit
        self.end = self._last_call_end = start
        self.texts: list[tuple[int, int]] = []
        """Where each text was found."""
        self.first_call = start
        """Where the name of the first call starts."""
        self.found_deferred = not deferred or self.find_text(deferred)

    def find_text(self, part: str) -> bool:
        """Whether the part is there. It is looked for after the parts so far, and then from the start."""
        if self._text.startswith(part, self.end, self._limit):  # as a rule; a search for a long text is slow to start
            self.texts.append((self.end, self.end + len(part)))
            self.end += len(part)
            return True
        for start in (self.end, self._start):
            if (at := self._text.find(part, start, self._limit)) >= 0:
                self.texts.append((at, at + len(part)))
                self.end = max(self.end, at + len(part))
                return True
        return False

    def find_call(self, function: Message, stops: tuple[str, ...]) -> bool:
        """Whether a call is there: its name after the call before it, and the name of each argument."""
        first = self._last_call_end == self._start
        for start in (self.end, self._last_call_end) if first else (self._last_call_end,):
            if (at := self._text.find(function["name"], start, self._limit)) >= 0:
                break
        else:
            return False
        if first:
            self.first_call = at
        self._last_call_end = at + len(function["name"])
        self.end = max(self.end, self._last_call_end)
        arguments = function["arguments"] if isinstance(function["arguments"], dict) else {}
        for value in arguments.values():  # a stop inside an argument does not end the turn
            if isinstance(value, str) and any(stop in value for stop in stops) and not self.find_text(value):
                self.find_text(json.dumps(value, ensure_ascii=False)[1:-1])
        gap = self._text[self._start : self._limit]
        return all(key in gap or json.dumps(key)[1:-1] in gap for key in map(str, arguments))


def whole_answers(turns: Turns, conversation: Conversation) -> list[tuple[int, int]]:
    """The characters of the last message of each trained answer. The assistant's messages in a row are one answer."""
    found = []
    is_trained = False
    for number, (start, stop) in turns.spans.items():
        message = conversation.messages[number]
        is_trained |= conversation.trained[number]
        # Some templates write the text that goes with a call after the tool's result, so the answer goes on there.
        is_deferred = "tool_calls" in message and split_reasoning(message)[1] not in turns.text[start:stop]
        if number + 1 not in turns.spans and not is_deferred:
            if is_trained:
                found.append((start, stop))
            is_trained = False
    return found
