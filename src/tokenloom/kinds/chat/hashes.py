"""The hashes of a conversation's content, by which records are deduplicated and held out."""

import json
import re

import msgspec
import xxhash

from tokenloom.kinds.chat.messages import Conversation, Message

_as_json = json.JSONEncoder(sort_keys=True, default=str).encode
_quote = msgspec.json.Encoder().encode
_ENDINGS = {role: f', "role": "{role}"}}'.encode() for role in ("system", "user", "assistant")}
_GREETING = re.compile(
    r"\W*(hi|hello|hey|good (morning|afternoon|evening)|hola|hallo|bonjour|ciao"
    r"|привет|你好|您好|こんにちは|안녕하세요)( there)?\W*",
    re.IGNORECASE,
)


def content_hash(*values: object) -> int:
    """A 64-bit hash of these JSON values."""
    return xxhash.xxh3_64_intdigest(_as_json(values).encode())


def messages_hash(*conversations: list[Message], rest: object) -> int:
    """`content_hash(*conversations, rest)`, with a quicker way for messages that have only a role and a content."""
    parts = [b"[" + b", ".join(map(_message_json, messages)) + b"]" for messages in conversations]
    parts.append(b"null" if rest is None else _as_json(rest).encode())
    return xxhash.xxh3_64_intdigest(b"[%b]" % b", ".join(parts))


def document_hash(content: int, part: Conversation, masks: list[object]) -> int:
    """The hash of one document of a conversation, from the hash of its content and from what is trained."""
    if part.arguments or masks:
        return content_hash(content, part.trained, part.arguments, *masks)
    flags = ", ".join(["true" if flag else "false" for flag in part.trained])
    return xxhash.xxh3_64_intdigest(f"[{content}, [{flags}], {{}}]".encode())


def _message_json(message: Message) -> bytes:
    if len(message) != 2 or message["role"] not in _ENDINGS:
        return _as_json(message).encode()
    content = message["content"]
    # msgspec quotes as `json` does, but only below U+007F.
    is_narrow = type(content) is str and content.isascii() and "\x7f" not in content
    return b'{"content": %b%b' % (
        _quote(content) if is_narrow else _as_json(content).encode(),
        _ENDINGS[message["role"]],
    )


def prompt_hash(whole: Conversation) -> int | None:
    """The hash by which `holdout_by: prompt` groups records. None if the prompt is blank.

    It covers the tools, and what others say before the first answer to more than a greeting.
    """
    prompt: list[str] = []
    asked = False
    first = 0 if whole.own_system else 1
    for message in whole.messages[first:]:
        if message["role"] != "assistant":
            prompt += message["role"], message["content"]
            asked = asked or (message["role"] == "user" and not _GREETING.fullmatch(message["content"][:40]))
        elif asked:
            break
    if not any(map(str.strip, prompt[1::2])):
        return None
    return xxhash.xxh3_64_intdigest("\0".join([*prompt, _as_json(whole.tools) if whole.tools else ""]).encode())
