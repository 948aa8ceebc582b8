"""Renders each shape of conversation once, and gives all conversations of that shape by joining strings.

A shape is the roles of the messages, and the white space around their texts. The result is always that of `find_turns`,
which also takes every conversation for which that is not proven.
"""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import BadRecord
from tokenloom.kinds.chat.messages import Conversation
from tokenloom.kinds.chat.placeholders import EDGE, placeholder, trace
from tokenloom.kinds.chat.render_limits import MOST_ADDED
from tokenloom.kinds.chat.template_probe import TurnFormat
from tokenloom.kinds.chat.turn_spans import SHARED_ROLES, Turns, find_turns, start_after_prompt

# A skeleton costs about as much as finding the turns of this many conversations, so rarer shapes get none.
WORTH_A_SKELETON = 4
_MOST_SHAPES = 2048
_MOST_MESSAGES = 128
_MOST_SPACES = 256


@dataclass(frozen=True, slots=True)
class _Skeleton:
    """What a template writes around the texts of one shape of conversation."""

    pieces: list[str]
    """The template's text, with a slot for that of message n at 2n + 1."""
    answers: list[tuple[int, int, int, str]]
    """For each of the assistant's messages: its number, the characters of its turn before and after its text, and the
    characters that the text may not start with."""
    own: list[int]
    """The piece before the text of each message that is no system prompt."""
    words: list[str]
    """What no text may hold."""
    most_size: int
    """Beyond this many characters, a render may meet its limits."""

    def fill(self, texts: list[str]) -> Turns | None:
        """The conversation with these stripped texts, or None if the skeleton does not hold for them."""
        pieces = self.pieces.copy()
        pieces[1::2] = texts
        ends = list(itertools.accumulate(map(len, pieces)))
        if ends[-1] > self.most_size:
            return None
        for word in self.words:
            for text in texts:
                if word[0] in text and word in text:  # a search for one character is many times as fast
                    return None
        spans = {}
        for number, before, after, not_first in self.answers:
            if texts[number][0] in not_first:
                return None
            spans[number] = ends[2 * number] - before, ends[2 * number + 1] + after
        return Turns("".join(pieces), spans, None, {}, [(ends[at], ends[at + 1]) for at in self.own])


class TurnFinder:
    """`find_turns` for one template, with the skeletons of the shapes that it has met. Threads may share it."""

    def __init__(self, turn_format: TurnFormat) -> None:
        self._turn_format = turn_format
        self._skeletons: dict[tuple[Any, ...], _Skeleton | None] = {}
        self._times_met: dict[tuple[Any, ...], int] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A worker process that is replaced gets this anew, while a thread of the parent may be adding shapes.
        return vars(self) | {"_skeletons": self._skeletons.copy(), "_times_met": {}}

    def __call__(self, conversation: Conversation) -> Turns:
        return self.from_skeleton(conversation) or find_turns(conversation, self._turn_format)

    def from_skeleton(self, conversation: Conversation, times: int = 1) -> Turns | None:
        """The conversation's turns, if its shape has a skeleton that holds for it. It counts as met this many times."""
        messages = conversation.messages
        if conversation.tools is not None or conversation.arguments or conversation.other_weights:
            return None
        texts = []
        shape: list[Any] = []
        for message in messages:
            content = message["content"]
            text = content.strip()
            if len(message) != 2 or not text:
                return None
            texts.append(text)
            if len(text) == len(content):
                shape.append(message["role"])
            else:
                lead = content.index(text[0])
                shape.append((message["role"], content[:lead], content[lead + len(text) :]))
        key = tuple(shape)
        skeleton = self._skeletons.get(key) or self._meet(key, times)
        return skeleton.fill(texts) if skeleton else None

    def _meet(self, shape: tuple[Any, ...], times: int) -> _Skeleton | None:
        """Counts a shape that has no skeleton, and tries to make one once the shape is common."""
        if shape in self._skeletons or len(self._skeletons) >= _MOST_SHAPES or len(shape) > _MOST_MESSAGES:
            return None
        parts = [(part, "", "") if isinstance(part, str) else part for part in shape]
        if sum(len(lead + trail) for _, lead, trail in parts) > _MOST_SPACES:
            return None
        if len(self._times_met) >= _MOST_SHAPES:
            self._times_met.clear()
        times += self._times_met.get(shape, 0)
        self._times_met[shape] = times
        if times < WORTH_A_SKELETON:
            return None
        messages = [
            {"role": role, "content": lead + placeholder(number) + trail}
            for number, (role, lead, trail) in enumerate(parts)
        ]
        try:
            skeleton = _make_skeleton(Conversation(messages, [False] * len(messages)), self._turn_format)
        except BadRecord:
            skeleton = None
        self._skeletons[shape] = skeleton
        return skeleton


def _make_skeleton(conversation: Conversation, turn_format: TurnFormat) -> _Skeleton | None:
    """The skeleton of a conversation of placeholders, if `find_turns` would take the same steps for real texts."""
    # 1. The template has to write each text once, in their order, without looking into any.
    messages = conversation.messages
    traced = trace(turn_format.template, conversation)
    pieces = traced.text.split(EDGE)
    pieces[1::2] = [EDGE + label + EDGE for label in pieces[1::2]]
    if len(pieces) != 2 * len(messages) + 1 or pieces[1::2] != list(map(placeholder, range(len(messages)))):
        return None
    turns = find_turns(conversation, turn_format)
    ends = list(itertools.accumulate(map(len, pieces)))
    if turns.text != traced.text:
        return None

    # 2. Each answer has to lie between the texts of others, and start after the generation prompt. Then the search for
    # its edges reads the template's text, and at most the answer's first character.
    answers = []
    for number, (start, stop) in turns.spans.items():
        if number == 0 or number + 1 in turns.spans:
            return None
        before = messages[number - 1]
        first, end, limit = ends[2 * number : 2 * number + 3]
        if start != start_after_prompt(turns.text, ends[2 * number - 1], limit, before, turn_format):
            return None
        if not start <= first < end <= stop <= limit:
            return None
        # An answer that starts with one of these may go on with the prompt, or be found in the template's text.
        opening = turn_format.after[before["role"]]
        space = before["content"].rpartition(EDGE)[2]
        gap = pieces[2 * number]
        prompts = (lead + opening.always + "".join(opening.optional) for lead in (space, "", json.dumps(space)[1:-1]))
        going_on = "".join(prompt[len(gap) :][:1] for prompt in prompts if prompt.startswith(gap))
        answers.append((number, first - start, stop - end, going_on + turns.text[start:first]))
    own = [2 * number for number, message in enumerate(messages) if message["role"] not in SHARED_ROLES]
    words = sorted(traced.words | {"</think>"})  # `find_turns` takes what comes before that for reasoning
    return _Skeleton(pieces, answers, own, words, MOST_ADDED // max(1, traced.copies))
