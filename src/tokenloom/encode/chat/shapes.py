"""Finds the conversation in a record. Each record is read by its own fields, so one source may mix shapes."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenloom.encode.chat.messages import Conversation, Tidier, decoded, is_answer, read_tools
from tokenloom.errors import BadRecord, printable
from tokenloom.read import Field

# For each role, the names under which it is found, the best first.
USUAL = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue", "dialog"),
    "prompt": ("prompt", "instruction", "user", "human", "question", "problem", "query", "input"),
    "completion": ("completion", "assistant", "response", "output", "solution", "answer", "target"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
ROLES = tuple(USUAL)
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")
NAMES = frozenset({*sum(USUAL.values(), _MEDIA), "context", "history", "chat_template_kwargs"})


@dataclass(frozen=True)
class Found:
    """A record's values by role, and the fields that they came from."""

    values: dict[str, Any]
    names: dict[str, str]
    loose: dict[str, Any]
    """The record's fields that are not null, under their names in lower case."""

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.values and "rejected" in self.values

    @property
    def is_chat(self) -> bool:
        has = self.values.keys()
        return "messages" in has or "chosen" in has or has >= {"prompt", "completion"}

    def taken(self, answers: Iterable[str]) -> list[str]:
        """The fields that make the conversation, with the first of these answers that is there."""
        answers = [role for role in answers if role in self.names]
        start = [role for role in ("messages", "prompt") if role in self.names][:1]
        return [self.names[role] for role in start + answers[: 2 if "rejected" in answers else 1]]


class Shapes:
    def __init__(self, fields: dict[str, str], tidier: Tidier, system: str | None, plain: bool) -> None:
        self._fields = {role: Field(spec, role) for role, spec in fields.items()}
        self._tidier, self._system, self._plain = tidier, system, plain
        self.roots = NAMES.union(*(field.roots for field in self._fields.values()))
        # What is named for one way to hold a conversation rules out the others.
        hidden = {"messages": ("prompt", "completion"), "prompt": ("messages",), "completion": ("messages", "chosen")}
        ruled_out = {other for role in fields for other in hidden.get(role, ())} | set(fields)
        self._usual = [(role, names) for role, names in USUAL.items() if role not in ruled_out]

    def find(self, record: dict[str, Any]) -> Found:
        loose = {str(name).strip().lower(): value for name, value in record.items() if value is not None}
        values, names = {}, {}
        for role, usual in self._usual:
            for name in usual:
                if name in loose and (role != "messages" or _is_list(loose[name])):
                    values[role], names[role] = loose[name], name
                    break
        for role, field in self._fields.items():
            if role not in ("system", "tools") or field.present(record):
                values[role], names[role] = field.get(record), field.spec
        if "messages" in values and "completion" in values and "completion" not in self._fields:
            stored = decoded(values["messages"], f'the "{names["messages"]}" field')
            if not isinstance(stored, list | tuple) or not stored or is_answer(stored[-1]):
                del values["completion"], names["completion"]  # a copy of the last answer, or its result
        if "prompt" not in self._fields and names.get("prompt") == "instruction":
            for name in ("input", "context"):
                if isinstance(more := loose.get(name), str) and more.strip() and isinstance(values["prompt"], str):
                    values["prompt"] = f"{values['prompt']}\n\n{more}" if values["prompt"] else more
        return Found(values, names, loose)

    def is_undesirable(self, found: Found) -> bool:
        """KTO marks bad answers so. A 0 or "no" may also be a class, so it counts only beside KTO's field names."""
        label = found.values.get("label")
        label = label.strip().lower() if isinstance(label, str) else label
        if label is False or label == "false":
            return True
        certain = "label" in self._fields or "messages" in found.names or found.names.get("completion") == "completion"
        return certain and label in (0, "0", "0.0", "no", "undesirable")

    def conversation(self, found: Found, answer: str, counts: Counter[str]) -> Conversation:
        """`answer` is the role that ends it: completion, chosen or rejected."""
        values = found.values
        if not found.is_chat:
            raise BadRecord(
                f"no conversation found (fields: {printable(', '.join(list(found.loose)[:20])) or 'none'}). "
                "Set fields: {messages: NAME}, or {prompt: NAME, completion: NAME}."
            )
        stored = self._stored(found, answer)
        result = Conversation(tools=read_tools(values.get("tools")))
        for message in stored:
            self._tidier.add(result, message, counts)
        for name in _MEDIA:
            if name in found.loose and (media := found.loose[name]) not in ("", []):
                self._tidier.media(f'the field "{name}"', counts, len(media) if isinstance(media, list) else 1)
                for message in result.messages:
                    message["content"] = _PLACEHOLDER.sub("", message["content"])
        system = values.get("system") or self._system
        if system and not any(message["role"] in ("system", "developer") for message in result.messages[:1]):
            result.messages.insert(0, {"role": "system", "content": _text(system, "system")})
            result.trained.insert(0, False)
        arguments = decoded(found.loose.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise BadRecord("chat_template_kwargs is not an object. Mend it.")
        result.arguments = arguments
        return result

    def _stored(self, found: Found, answer: str) -> list[Any]:
        values = found.values
        if "messages" in values:
            start = decoded(values["messages"], f'the "{found.names["messages"]}" field')
            if not isinstance(start, list | tuple):
                raise BadRecord(f'the "{found.names["messages"]}" field is not a list of messages. Mend it.')
            if answer not in values:
                return list(start)
        elif "prompt" in values:
            start = _turns(found.loose.get("history") or []) + _as_messages(values["prompt"], "user", "prompt")
        else:
            return self._without_prompt(values[answer], values.get("chosen" if answer == "rejected" else "rejected"))
        end = _as_messages(values[answer], "assistant", answer)
        # An answer that is a whole conversation brings its own prompt.
        whole = len(end) > 1 and isinstance(end[0], dict) and _role(end[0]) in ("system", "user", "human")
        return end if whole else [*start, *end]

    def _without_prompt(self, answer: Any, other: Any) -> list[Any]:
        if not isinstance(answer, str):
            return _as_messages(answer, "assistant", "chosen")
        if self._plain and isinstance(other, str):
            common = os.path.commonprefix([answer, other])  # noqa: RUF071 (texts, not paths)
            cut = max(map(common.rfind, " \n")) + 1  # whole words
            return [{"role": "user", "content": answer[:cut]}, {"role": "assistant", "content": answer[cut:]}]
        start, *turns = _TRANSCRIPT.split("\n\n" + answer.lstrip())
        if start or not turns:
            raise BadRecord("the record has no prompt. Set fields: {prompt: NAME}, or template: none for plain text.")
        return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def _is_list(value: Any) -> bool:
    """A CSV file holds its list as a string."""
    return isinstance(value, list | tuple) or (isinstance(value, str) and value.lstrip()[:1] == "[")


def _role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).lower()


def _text(value: Any, role: str) -> str:
    if isinstance(value, str) or (type(value) in (int, float) and value == value):
        return str(value)
    found = "null" if value is None else "NaN" if isinstance(value, float) else f"of type {type(value).__name__}"
    raise BadRecord(f"the {role} is {found}, not text. Mend it, or set fields: {{{role}: NAME}}.")


def _as_messages(value: Any, speaker: str, role: str) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [value]
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content)"\s*:.*\]\s*\Z', value, re.DOTALL):
        return list(decoded(value, f"the {role}"))
    return [{"role": speaker, "content": _text(value, role)}]


def _turns(history: Any) -> list[Any]:
    """Alpaca's earlier turns."""
    history = decoded(history, "the history")
    if not isinstance(history, list) or not all(isinstance(turn, list | dict) for turn in history):
        raise BadRecord("the history is not a list of [prompt, answer]. Mend it.")
    speakers = ("user", "assistant")
    return [
        message
        for turn in history
        for message in (
            [turn] if isinstance(turn, dict) else [{"role": speakers[i % 2], "content": t} for i, t in enumerate(turn)]
        )
    ]
