"""Parses the formats in which one field holds turns: messages, [prompt, answer] pairs, a transcript, or plain text."""

import contextlib
import re
from typing import Any

from tokenloom.errors import BadRecord
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.json_values import as_json, decoded
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of, spelled_role
from tokenloom.read.names import squashed

_JSON_LIST = re.compile(r"""\s*\[\s*\{\s*["'].*\]\s*\Z""", re.DOTALL)
_JSON_OBJECT = re.compile(r"""\s*\{\s*["'].*\}\s*\Z""", re.DOTALL)
_HH_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_SPEAKER = re.compile(
    r"(?:\A\s*|\n+)(?:#+ )?(SYSTEM|System|USER|User|HUMAN|Human|ASSISTANT|Assistant|FUNCTION RESPONSE):[ \n]?"
)
_TRAILING_EOS = re.compile(r"(<\|endoftext\|>|</s>)\Z")
_PROMPT_KEYS = tuple(map(squashed, field_names.CHAT["prompt"]))
_ANSWER_KEYS = (*map(squashed, field_names.CHAT["completion"]), "gpt", "bot")


def as_messages(value: Any, objects: bool = False) -> Any:
    """The value as a list of messages if it holds any, and else unchanged.

    It may be one message, a list of them, an object with a list under `messages`, or a string of JSON for a list. With
    `objects`, a string of JSON for an object is decoded too.
    """
    found = value
    if isinstance(value, str) and (_JSON_LIST.match(value) or (objects and _JSON_OBJECT.match(value))):
        with contextlib.suppress(BadRecord):
            found = decoded(value, "")
    if isinstance(found, dict) and role_of(found):
        return [found]
    if isinstance(found, dict):
        found = next((found[name] for name in field_names.CHAT["messages"] if is_conversation(found.get(name))), None)
    return list(found) if is_conversation(found) else value


def holds_messages(value: Any) -> bool:
    """Whether a field with the usual name for messages is meant to hold them. A CSV file has its list as a string."""
    if isinstance(value, str):
        return bool(re.match(r"\s*\[\s*([\[{\]]|\Z)", value)) or isinstance(as_messages(value, objects=True), list)
    return isinstance(value, list | tuple) or isinstance(as_messages(value), list)


def messages_of(value: Any, name: str) -> list[Any]:
    """The messages in a field that must hold a whole conversation. `name` is the field's, for errors."""
    if isinstance(value, str) and is_transcript(value):
        return _parse_transcript(value)
    value = decoded(value, f'the "{name}" field')
    value = as_messages(value) if isinstance(value, dict) else value
    if not isinstance(value, list | tuple):
        raise BadRecord(f'the "{name}" field is not a list of messages. Mend it.')
    if is_conversation(value):
        return list(value)
    return [message for item in value for message in _exchange_messages(item)]


def _exchange_messages(item: Any) -> list[Any]:
    """Expands [prompt, answer], or an object that has both, into messages. Anything else is one message already."""
    if isinstance(item, list | tuple):
        speakers = ("user", "assistant")
        return [t if isinstance(t, dict) else {"role": speakers[i % 2], "content": t} for i, t in enumerate(item)]
    if not isinstance(item, dict) or spelled_role(item):
        return [item]
    rest = {squashed(key): key for key in item}
    asked, answered = ([rest[name] for name in usual if name in rest] for usual in (_PROMPT_KEYS, _ANSWER_KEYS))
    if len(asked) != 1 or len(answered) != 1:
        return [item]
    system = [{"role": "system", "content": item[rest["system"]]}] if item.get(rest.get("system")) else []
    others = {key: value for key, value in item.items() if key not in (*asked, *answered, rest.get("system"))}
    answer = others | {"role": "assistant", "content": item[answered[0]]}
    return [*system, {"role": "user", "content": item[asked[0]]}, answer]


def is_transcript(text: str) -> bool:
    """Whether the text starts with a speaker's name and a colon, and has a turn of the assistant."""
    return bool(_SPEAKER.match(text)) and any(found.lower() == "assistant" for found in _SPEAKER.findall(text))


def _parse_transcript(text: str) -> list[Any]:
    _, *turns = _SPEAKER.split(text)
    return [
        {"role": speaker.lower().replace(" ", "_"), "content": _TRAILING_EOS.sub("", said.strip()).rstrip()}
        for speaker, said in zip(turns[::2], turns[1::2], strict=True)
    ]


def without_speaker(text: str) -> str:
    """Removes the "SYSTEM:" with which the system prompt beside a transcript starts."""
    return text[found.end() :] if (found := _SPEAKER.match(text)) and found[1].lower() == "system" else text


def parse_hh_dialogue(text: str) -> list[Any] | None:
    """Parses a "Human: ... Assistant: ..." text, as in Anthropic's HH-RLHF data. None for any other text."""
    start, *turns = _HH_SPEAKER.split("\n\n" + text.lstrip())
    if start or not turns:
        return None
    return [{"role": role, "content": said} for role, said in zip(turns[::2], turns[1::2], strict=True)]


def text_of(value: Any, role: str) -> str:
    """A field's value as text: a number as printed, and a list, object or boolean as JSON. Refuses null and NaN."""
    if isinstance(value, str) or (type(value) in (int, float) and value == value):
        return str(value)
    if isinstance(value, bool | dict | list):
        return as_json(value)
    found = "null" if value is None else "NaN" if isinstance(value, float) else f"of type {type(value).__name__}"
    raise BadRecord(f"the {role} is {found}, not text. Mend it, or set fields: {{{role}: NAME}}.")


def is_text_blocks(value: Any) -> bool:
    """Whether the value is a list of typed text blocks, as the content of one message may be."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and str(first.get("type")).endswith("text") and "text" in first


def all_text(value: Any) -> str:
    """All the text of some messages, or of a value that stands for one."""
    if isinstance(value, list | tuple):
        return "".join(map(all_text, value))
    if isinstance(value, dict):
        return all_text(next((value[key] for key in CONTENT_KEYS if value.get(key) is not None), ""))
    return "" if value is None else str(value)
