"""Finds the assistant's turns in a rendered conversation, and checks that the template lost nothing.

Only the text of the others is marked, because templates take an assistant's text apart. A turn lies in the gap after a
marked text: from the end of the generation prompt, through the first stop after all that the assistant said.
"""

import bisect
import json
from dataclasses import dataclass

from tokenloom.encode.chat.messages import Conversation, Message
from tokenloom.encode.chat.probe import Habits, Opening
from tokenloom.encode.chat.template import OTHER_TEMPLATE, Marked
from tokenloom.errors import BadRecord, printable


@dataclass(frozen=True)
class Turns:
    text: str
    spans: dict[int, tuple[int, int]]
    """The characters of each assistant's message, by its number."""
    lost_reasoning: bool
    """Whether the template left out the reasoning of an earlier turn that is trained."""


def find_turns(conversation: Conversation, habits: Habits) -> Turns:
    marked, name = habits.template.mark(conversation), habits.template.name
    text, messages = marked.text, conversation.messages
    for tool in conversation.tools or ():
        label = (tool.get("function") if isinstance(tool.get("function"), dict) else tool).get("name")
        if isinstance(label, str) and not _outside_marks(marked, label):
            raise BadRecord(f"{name} drops the tools. Set template to one that has tools, such as template: builtin.")
    spans: dict[int, tuple[int, int]] = {}
    cursor, lost, owed = 0, False, ""
    final = max((number for number, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    for number, message in enumerate(messages):
        if number in marked.places:
            cursor = marked.places[number][1] if number + 1 not in marked.places else cursor
        if message["role"] != "assistant":
            continue
        following = bisect.bisect_left(marked.starts, cursor + (marked.places.get(number - 1, (0, 1))[0] == cursor))
        limit = marked.starts[following] if following < len(marked.starts) else len(text)
        start = _start(text, cursor, limit, messages[number - 1] if number - 1 in marked.places else None, habits)
        if start is None or (start == cursor == 0):
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) starts. {OTHER_TEMPLATE}")
        said = _Said(text, start, limit, owed)
        content = message["content"].strip()
        thought, closed, answer = content.rpartition("</think>")
        reasoning = (message.get("reasoning_content") or thought.partition("<think>")[2] or thought).strip()
        if not said.take(reasoning):
            if number == final and conversation.trained[number] and number + 1 == len(messages):
                raise BadRecord(
                    f"{name} drops the reasoning of message {number + 1}. Set template to one that has reasoning, such "
                    "as template: builtin, or set reasoning: drop."
                )
            lost |= conversation.trained[number]
        answer = answer.strip() if closed else content
        # Some templates write the text that goes with a call after the tool's result, in the next turn.
        owed = "" if said.take(answer) else answer
        if not said.whole or (owed and not ("tool_calls" in message and _same_weight_follows(conversation, number))):
            raise BadRecord(f"{name} drops or changes the text of an assistant's message. {OTHER_TEMPLATE}")
        for call in message.get("tool_calls", ()):
            if not said.take_call(call["function"]):
                raise BadRecord(
                    f'{name} drops the call of "{printable(call["function"]["name"][:60])}" in message {number + 1}. '
                    "Set template to one that has tools, such as template: builtin."
                )
        stop = _stop(text, said.end, limit, habits, "tool_calls" in message)
        if stop is None and limit < len(text) and habits.stops:
            raise BadRecord(f"{name} does not show where message {number + 1} (assistant) ends. {OTHER_TEMPLATE}")
        cursor = stop or (limit if limit == len(text) else said.end)
        spans[number] = start, cursor
    return Turns(text, spans, lost)


def _outside_marks(marked: Marked, word: str) -> bool:
    inside = sum(marked.text.count(word, start, stop) for start, stop in marked.places.values())
    return marked.text.count(word) > inside or (json.dumps(word) in marked.text and not word.isascii())


def _same_weight_follows(conversation: Conversation, number: int) -> bool:
    later = range(number + 1, len(conversation.messages))
    after = next((at for at in later if conversation.messages[at]["role"] != "tool"), None)
    if after is None or conversation.messages[after]["role"] != "assistant":
        return False
    return conversation.trained[after] == conversation.trained[number]


def _start(text: str, cursor: int, limit: int, before: Message | None, habits: Habits) -> int | None:
    opening: Opening | None = habits.after.get(before["role"]) if before else None
    found = -1
    if before and opening:
        # The white space at the end of a message lies outside its markers, and may have been trimmed or quoted.
        space = before["content"][len(before["content"].rstrip()) :]
        for skipped in (space, "", json.dumps(space)[1:-1]):
            if text.startswith(skipped + opening.always, cursor, limit):
                found = cursor + len(skipped)
                break
    if found < 0 or opening is None:
        opening = habits.header
        found = text.find(opening.always, cursor, limit) if opening.always or before is None else -1
        if found < 0:
            return None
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
        for start in (self.end, self._start):
            if (at := self._text.find(part, start, self._limit)) >= 0:
                self.end = max(self.end, at + len(part))
                return True
        return False

    def take_call(self, function: Message) -> bool:
        """Its name must come after the call before it, and each argument's name must be there."""
        first = self._call == self._start
        for start in (self.end, self._call) if first else (self._call,):
            if (at := self._text.find(function["name"], start, self._limit)) >= 0:
                break
        else:
            return False
        self._call = at + len(function["name"])
        self.end = max(self.end, self._call)
        keys = map(str, function["arguments"]) if isinstance(function["arguments"], dict) else ()
        gap = self._text[self._start : self._limit]
        return all(key in gap or json.dumps(key)[1:-1] in gap for key in keys)
