"""The ways in which a field holds turns: messages, pairs of turns, a transcript, or one side's text."""

import contextlib
import re
from typing import Any

from tokenloom.errors import BadRecord
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.values import as_json, decoded
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of, spelled_role
from tokenloom.read.names import squashed

_SPELLED_LIST = re.compile(r"""\s*\[\s*\{\s*["'].*\]\s*\Z""", re.DOTALL)
_SPELLED_OBJECT = re.compile(r"""\s*\{\s*["'].*\}\s*\Z""", re.DOTALL)
_OF_HH = re.compile(r"\n\n(Human|Assistant): ?")
_SPEAKER = re.compile(
    r"(?:\A\s*|\n+)(?:#+ )?(SYSTEM|System|USER|User|HUMAN|Human|ASSISTANT|Assistant|FUNCTION RESPONSE):[ \n]?"
)
_OWN_STOP = re.compile(r"(<\|endoftext\|>|</s>)\Z")
_USERS, _ANSWERS = (tuple(map(squashed, field_names.CHAT[role])) for role in ("prompt", "completion"))
_ANSWERS += ("gpt", "bot")


def as_list(value: Any, objects: bool = False) -> Any:
    """The messages that a string spells, or that an object holds under `messages`. Any other value as it is."""
    found = value
    if isinstance(value, str) and (_SPELLED_LIST.match(value) or (objects and _SPELLED_OBJECT.match(value))):
        with contextlib.suppress(BadRecord):
            found = decoded(value, "")
    if isinstance(found, dict) and role_of(found):
        return [found]
    if isinstance(found, dict):
        found = next((found[name] for name in field_names.CHAT["messages"] if is_conversation(found.get(name))), None)
    return list(found) if is_conversation(found) else value


def is_list(value: Any) -> bool:
    """Whether a field with the usual name for messages is meant to hold them. A CSV file has its list as a string."""
    if isinstance(value, str):
        return bool(re.match(r"\s*\[\s*([\[{\]]|\Z)", value)) or isinstance(as_list(value, objects=True), list)
    return isinstance(value, list | tuple) or isinstance(as_list(value), list)


def messages_of(value: Any, name: str) -> list[Any]:
    """Of a field that is to hold a whole conversation."""
    if isinstance(value, str) and is_transcript(value):
        return _transcript(value)
    value = decoded(value, f'the "{name}" field')
    value = as_list(value) if isinstance(value, dict) else value
    if not isinstance(value, list | tuple):
        raise BadRecord(f'the "{name}" field is not a list of messages. Mend it.')
    if is_conversation(value):
        return list(value)
    return [message for item in value for message in _exchange(item)]


def _exchange(item: Any) -> list[Any]:
    """A user's turn with its answer, as [prompt, answer] or as an object that has both. Anything else is a message."""
    if isinstance(item, list | tuple):
        speakers = ("user", "assistant")
        return [t if isinstance(t, dict) else {"role": speakers[i % 2], "content": t} for i, t in enumerate(item)]
    if not isinstance(item, dict) or spelled_role(item):
        return [item]
    rest = {squashed(key): key for key in item}
    asked, answered = ([rest[name] for name in usual if name in rest] for usual in (_USERS, _ANSWERS))
    if len(asked) != 1 or len(answered) != 1:
        return [item]
    system = [{"role": "system", "content": item[rest["system"]]}] if item.get(rest.get("system")) else []
    others = {key: value for key, value in item.items() if key not in (*asked, *answered, rest.get("system"))}
    answer = others | {"role": "assistant", "content": item[answered[0]]}
    return [*system, {"role": "user", "content": item[asked[0]]}, answer]


def is_transcript(text: str) -> bool:
    """Whether it starts with a speaker's name and a colon, and has a turn of the assistant."""
    return bool(_SPEAKER.match(text)) and any(found.lower() == "assistant" for found in _SPEAKER.findall(text))


def _transcript(text: str) -> list[Any]:
    _, *turns = _SPEAKER.split(text)
    return [
        {"role": speaker.lower().replace(" ", "_"), "content": _OWN_STOP.sub("", said.strip()).rstrip()}
        for speaker, said in zip(turns[::2], turns[1::2], strict=True)
    ]


def without_speaker(text: str) -> str:
    """A transcript's system prompt has its speaker's name too."""
    return text[found.end() :] if (found := _SPEAKER.match(text)) and found[1].lower() == "system" else text


def dialogue_of(text: str) -> list[Any] | None:
    """One side of a pair as Anthropic's preference data has it."""
    start, *turns = _OF_HH.split("\n\n" + text.lstrip())
    if start or not turns:
        return None
    return [{"role": role, "content": said} for role, said in zip(turns[::2], turns[1::2], strict=True)]


def text_of(value: Any, role: str) -> str:
    if isinstance(value, str) or (type(value) in (int, float) and value == value):
        return str(value)
    if isinstance(value, bool | dict | list):
        return as_json(value)
    found = "null" if value is None else "NaN" if isinstance(value, float) else f"of type {type(value).__name__}"
    raise BadRecord(f"the {role} is {found}, not text. Mend it, or set fields: {{{role}: NAME}}.")


def is_content(value: Any) -> bool:
    """Whether it is a list of typed blocks of text, as one message may have."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and str(first.get("type")).endswith("text") and "text" in first


def said_in(value: Any) -> str:
    """All the text of some messages, or of a value that stands for one."""
    if isinstance(value, list | tuple):
        return "".join(map(said_in, value))
    if isinstance(value, dict):
        return said_in(next((value[key] for key in CONTENT_KEYS if value.get(key) is not None), ""))
    return "" if value is None else str(value)
