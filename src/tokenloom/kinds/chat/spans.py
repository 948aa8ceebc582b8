"""Finds the assistant's turns in a rendered conversation, and checks that the template lost nothing.

Only the text of the others is marked, because templates take an assistant's text apart. A turn lies in the gap after a
marked text: from the end of the generation prompt, through the first stop after all that the assistant said.
"""

import bisect
import json
from dataclasses import dataclass, replace

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds.chat.messages import Conversation, Message, split_reasoning
from tokenloom.kinds.chat.probe import Habits, Opening
from tokenloom.kinds.chat.template import OTHER_TEMPLATE, Marked

_WITH_TOOLS = "Set template to one that has tools, such as template: builtin."


@dataclass(frozen=True)
class Turns:
    text: str
    spans: dict[int, tuple[int, int]]
    """The characters of each assistant's message, by its number."""
    lost_reasoning: int | None
    """The last earlier turn that is trained and whose reasoning the template left out."""


def find_turns(conversation: Conversation, habits: Habits) -> Turns:
    marked, name = habits.template.mark(conversation), habits.template.name
    text, messages = marked.text, conversation.messages
    if conversation.tools and not _has_tools(conversation, habits, marked):
        raise BadRecord(f"{name} drops the tools. {_WITH_TOOLS}")
    spans: dict[int, tuple[int, int]] = {}
    cursor, lost, owed = 0, None, ""
    for number, message in enumerate(messages):
        if number in marked.places:
            cursor = marked.places[number][1] if number + 1 not in marked.places else cursor
        if message["role"] != "assistant":
            continue
        following = bisect.bisect_left(marked.starts, cursor + (marked.places.get(number - 1, (0, 1))[0] == cursor))
        limit = marked.starts[following] if following < len(marked.starts) else len(text)
        start = (
            _after_prompt(text, cursor, limit, messages[number - 1], habits) if number - 1 in marked.places else None
        )
        if start is None:
            start = _after_header(text, cursor, limit, _place(conversation, number, habits), habits)
        if start is None:
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) starts. {OTHER_TEMPLATE}")
        # A turn may lack a stop before a system message or a second answer.
        next_role = messages[number + 1]["role"] if number + 1 < len(messages) else None
        may_run_on = not habits.stops or next_role in ("system", "developer")
        if next_role == "assistant" and (place := _place(conversation, number + 1, habits)) and start <= place < limit:
            limit, may_run_on = place, True

        said = _Said(text, start, limit, owed)
        reasoning, answer = split_reasoning(message)
        if not said.take(reasoning) and conversation.trained[number]:
            if next_role is None:
                raise BadRecord(
                    f"{name} drops the reasoning of message {number + 1}. Set template to one that has reasoning, such "
                    "as template: builtin, or set reasoning: drop."
                )
            lost = number
        # Some templates write the text that goes with a call after the tool's result, in the next turn.
        owed = "" if said.take(answer) else answer
        calls = message.get("tool_calls", ())
        if not said.whole or (owed and not (calls and _same_weight_follows(conversation, number))):
            raise BadRecord(f"{name} drops or changes the text of an assistant's message. {OTHER_TEMPLATE}")
        for call in calls:
            if not said.take_call(call["function"], habits.stops):
                called = printable(call["function"]["name"][:60])
                raise BadRecord(f'{name} drops the call of "{called}" in message {number + 1}. {_WITH_TOOLS}')
        stop = _stop(text, said.end, limit, habits, bool(calls))
        if stop is None and limit < len(text) and (calls or not may_run_on):
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) ends. {OTHER_TEMPLATE}")
        cursor = stop or (limit if limit == len(text) else said.end)
        spans[number] = start, cursor
    return Turns(text, spans, lost)


def _has_tools(conversation: Conversation, habits: Habits, marked: Marked) -> bool:
    for tool in conversation.tools or ():
        label = (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")
        if isinstance(label, str) and not _outside_marks(marked, label):
            return False
    try:  # the names may come from the calls alone
        return habits.template.render(replace(conversation, tools=None)) != marked.text
    except BadRecord:
        return True


def _outside_marks(marked: Marked, word: str) -> bool:
    inside = sum(marked.text.count(word, start, stop) for start, stop in marked.places.values())
    return marked.text.count(word) > inside or (json.dumps(word) in marked.text and not word.isascii())


def _same_weight_follows(conversation: Conversation, number: int) -> bool:
    later = range(number + 1, len(conversation.messages))
    after = next((at for at in later if conversation.messages[at]["role"] != "tool"), None)
    if after is None or conversation.messages[after]["role"] != "assistant":
        return False
    return conversation.trained[after] == conversation.trained[number]


def _after_prompt(text: str, cursor: int, limit: int, before: Message, habits: Habits) -> int | None:
    """Where an answer to a user or a tool starts."""
    if opening := habits.after.get(before["role"]):
        # The white space at the end of a message lies outside its markers, and may have been trimmed or quoted.
        space = before["content"][len(before["content"].rstrip()) :]
        for skipped in (space, "", json.dumps(space)[1:-1]):
            if text.startswith(skipped + opening.always, cursor, limit):
                return _past(opening, text, cursor + len(skipped), limit)
    return None


def _after_header(text: str, cursor: int, limit: int, place: int | None, habits: Habits) -> int | None:
    """Where any other answer starts. Its `place`, if known, keeps a header that is only quoted from counting."""
    header = habits.header.always
    if place is not None and cursor <= place < limit:
        found = text.rfind(header, cursor, place) if header else -1
        return place if found < 0 else _past(habits.header, text, found, place)
    found = text.find(header, cursor, limit) if header else -1
    if found < 0 and cursor and text.endswith(habits.stops, 0, cursor) and not header:
        return cursor
    return None if found < 0 else _past(habits.header, text, found, limit)


def _place(conversation: Conversation, number: int, habits: Habits) -> int | None:
    """Where the text of an answer starts, if that is all it has and the template takes markers around it."""
    message = conversation.messages[number]
    if "tool_calls" in message or split_reasoning(message) != ("", message["content"].strip()):
        return None
    try:
        return habits.template.mark(conversation, answer=number).places[number][0]
    except (BadRecord, KeyError):
        return None


def _past(opening: Opening, text: str, found: int, limit: int) -> int:
    start = found + len(opening.always)
    for unit in opening.optional:
        if not text.startswith(unit, start, limit):
            break
        start += len(unit)
    return start


def _stop(text: str, start: int, limit: int, habits: Habits, calls: bool) -> int | None:
    for stops in (habits.stops, habits.call_stops if calls else ()):
        if found := [(at, -len(stop)) for stop in stops if (at := text.find(stop, start, limit)) >= 0]:
            at, length = min(found)
            return at - length
    return None


class _Said:
    """Looks for the parts of a message in its gap, in their order where it can, and keeps where the last one ends."""

    def __init__(self, text: str, start: int, limit: int, owed: str) -> None:
        self._text, self._start, self._limit = text, start, limit
        self.end = self._call = start
        self.whole = self.take(owed)

    def take(self, part: str) -> bool:
        if self._text.startswith(part, self.end, self._limit):  # as a rule; a search for a long text is slow to start
            self.end += len(part)
            return True
        for start in (self.end, self._start):
            if (at := self._text.find(part, start, self._limit)) >= 0:
                self.end = max(self.end, at + len(part))
                return True
        return False

    def take_call(self, function: Message, stops: tuple[str, ...]) -> bool:
        """Its name must come after the call before it, and each argument's name must be there."""
        first = self._call == self._start
        for start in (self.end, self._call) if first else (self._call,):
            if (at := self._text.find(function["name"], start, self._limit)) >= 0:
                break
        else:
            return False
        self._call = at + len(function["name"])
        self.end = max(self.end, self._call)
        arguments = function["arguments"] if isinstance(function["arguments"], dict) else {}
        for value in arguments.values():  # a stop inside an argument does not end the turn
            if isinstance(value, str) and any(stop in value for stop in stops) and not self.take(value):
                self.take(json.dumps(value, ensure_ascii=False)[1:-1])
        gap = self._text[self._start : self._limit]
        return all(key in gap or json.dumps(key)[1:-1] in gap for key in map(str, arguments))
