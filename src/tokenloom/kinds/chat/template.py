"""Renders conversations with one chat template: plainly, or with markers that show where each message's text lands."""

import datetime
import json
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds.chat import sandbox
from tokenloom.kinds.chat.messages import Conversation, Message

# Noncharacters, which Unicode sets aside for a program's own use.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
"""A marked text is OPEN, its message's number, CLOSE, the text, CLOSE."""
ESCAPE = "\ufdd2"
"""Put inside a control string in the data, so that it is tokenized as text."""
OTHER_TEMPLATE = "Set template to one that takes it, such as template: builtin."


@dataclass(slots=True)
class MarkedText:
    """A rendered conversation, and where the text of each marked message lies in it."""

    text: str
    places: dict[int, tuple[int, int]]
    starts: list[int]
    """Where each marked text starts, in rising order. A template may write one twice."""


@dataclass(frozen=True)
class Template:
    """A chat template's text and variables, and the form in which it takes messages."""

    name: str
    source: str
    variables: dict[str, Any]
    date: datetime.date
    # What templates disagree on. The probe finds the form that this one takes.
    blocks: bool = False
    string_arguments: bool = False
    null_content: bool = False
    environment: type[sandbox.LimitedEnvironment] = sandbox.LimitedEnvironment

    def render(self, conversation: Conversation, prompt: bool = False, messages: list[Message] | None = None) -> str:
        """The conversation's text. Raises BadRecord if the template fails.

        `prompt` adds the generation prompt. `messages`, if given, take the place of the conversation's.
        """
        messages = conversation.messages if messages is None else messages
        if self.blocks or self.string_arguments or self.null_content:
            messages = [self.adapt(message) for message in messages]
        variables = {
            "documents": None,
            **self.variables,
            **conversation.arguments,
            "messages": messages,
            "tools": conversation.tools,
            "add_generation_prompt": prompt,
        }
        try:
            return sandbox.render(self.source, variables, self.date, self.environment)
        except Exception as error:  # a template can fail in any way that Python can
            cause = printable(str(error)[:300].rstrip(".") or type(error).__name__)
            raise BadRecord(f"{self.name} refuses this conversation: {cause}. {OTHER_TEMPLATE}") from None

    def adapt(self, message: Message) -> Message:
        """A copy of the message in the form that this template takes."""
        message = dict(message)
        if self.string_arguments and "tool_calls" in message:
            message["tool_calls"] = [_with_string_arguments(call) for call in message["tool_calls"]]
        if self.null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.blocks:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def mark(self, conversation: Conversation, prompt: bool = False, answer: int | None = None) -> MarkedText:
        """Renders the conversation, and locates the text of each system, user and tool message in it.

        Of the assistant's messages, only number `answer` is located. Raises BadRecord unless the template writes each
        marked text whole, and just as it does without markers.
        """
        # 1. Put markers around each text, inside its outer white space, which the template may trim.
        messages = list(conversation.messages)
        expected = {}
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and number != answer:
                continue
            content = message["content"]
            core = content.strip()
            # Templates tell an empty system message from any other, and it has nothing to protect.
            if core or message["role"] in ("user", "tool"):
                lead = len(content) - len(content.lstrip())
                marked = f"{content[:lead]}{OPEN}{number}{CLOSE}{core}{CLOSE}{content[lead + len(core) :]}"
                messages[number] = message | {"content": marked}
                expected[number] = core
        # 2. Render with and without them. Take the markers out again, and note where they were.
        text = self.render(conversation, prompt)
        first, *parts = self.render(conversation, prompt, messages).split(OPEN)
        pieces = [first]
        places = {}
        starts = []
        size = len(first)
        for part in parts:
            label, *rest = part.split(CLOSE)
            # A template may quote a text, but not shorten it.
            if len(rest) == 2 and label.isdecimal() and len(rest[0]) >= len(expected.get(int(label), "")):
                places[int(label)] = size, size + len(rest[0])
            starts.append(size)
            pieces += rest
            size += sum(map(len, rest))
        # 3. Check that no text is missing, and that the markers changed nothing.
        for number in expected.keys() - places.keys():
            role = messages[number]["role"]
            raise BadRecord(f"{self.name} drops all or part of message {number + 1} ({role}). {OTHER_TEMPLATE}")
        if "".join(pieces) != text:
            raise BadRecord(
                f"{self.name} acts on the text of a system, user or tool message, so no loss mask can be trusted. "
                + OTHER_TEMPLATE
            )
        return MarkedText(text, places, starts)


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
