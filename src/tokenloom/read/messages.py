"""Recognises a chat message in parsed JSON, which tells one conversation from a list of records."""

from typing import Any

SPEAKERS = (
    dict.fromkeys(("user", "human", "prompter"), "user")
    | dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "ai", "function_call", "tool_call"), "assistant")
    | dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool")
    | {"system": "system", "developer": "developer"}
)
"""The role that each spelling stands for."""
SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
CONTENT_KEYS = ("content", "value", "parts", "text", "message")


def spelled_role(message: Any) -> str | None:
    """The role as the message spells it, in lower case."""
    if not isinstance(message, dict):
        return None
    if type(role := message.get("role")) is str and role in SPEAKERS:
        return role
    if "role" not in message and "from" not in message:
        message = {str(key).strip().lower(): value for key, value in message.items()}
    return next((str(message[key]).strip().lower() for key in SPEAKER_KEYS if message.get(key)), None)


def role_of(message: Any) -> str | None:
    """system, developer, user, assistant or tool. None for anything that is not a message."""
    return SPEAKERS.get(spelled_role(message) or "")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and role_of(value[0]) is not None
