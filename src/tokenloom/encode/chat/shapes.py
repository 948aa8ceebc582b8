"""Finds the conversation in a record. Each record is read by its own fields, so one source may mix shapes."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.encode import advice, names
from tokenloom.encode.chat import turns
from tokenloom.encode.chat.messages import Conversation, Tidier, split_reasoning
from tokenloom.encode.chat.parts import as_part, field_for, usual_parts
from tokenloom.encode.chat.tools import lists_tools, read_tools
from tokenloom.encode.chat.values import decoded
from tokenloom.encode.unused import fields_line, flag_of, is_prose, means_not_to_train
from tokenloom.errors import BadRecord, printable
from tokenloom.read.messages import CONTENT_KEYS, is_conversation, role_of
from tokenloom.read.names import squashed
from tokenloom.read.wrapped import wrapping

ROLES = tuple(names.CHAT)
_LOOKED_FOR = names.CHAT | {"parts": names.PROMPT_PARTS, "extras": names.CHAT_EXTRAS}
NAMES = frozenset(name for usual in _LOOKED_FOR.values() for name in usual)
_OPTIONAL = ("system", "tools", "context", "reasoning", "weight")
# What is named for one way to hold a conversation rules out the others.
_RULES_OUT = {
    "messages": ("prompt", "completion", "context", "reasoning"),
    "prompt": ("messages", "parts", "context"),
    "completion": ("messages", "chosen", "reasoning"),
}
_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_BAD_LABELS = ("undesirable", "bad", "rejected", "incorrect", "wrong")


@dataclass
class Found:
    """A record's values by role, and the fields that they came from."""

    record: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    specs: dict[str, str] = field(default_factory=dict)
    """For each role, the field or pattern that `fields` would name."""
    used: set[str] = field(default_factory=set)
    """The record's own keys."""
    parts: list[str] = field(default_factory=list)
    """The fields that make a prompt of text, blank ones too."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The history, the template's arguments and media, by their squashed names."""

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.values and "rejected" in self.values

    @property
    def is_chat(self) -> bool:
        has = self.values.keys()
        return "messages" in has or "chosen" in has or has >= {"prompt", "completion"}

    @property
    def is_finished(self) -> bool:
        """Whether the record brings its turns as messages, and not in fields of text."""
        return "messages" in self.values or "prompt" not in self.values or is_conversation(self.values["prompt"])

    def taken(self, answers: Iterable[str]) -> list[str]:
        """The fields that make the conversation, with the first of these answers that is there."""
        answers = [role for role in answers if role in self.specs]
        start = [role for role in ("messages", "prompt") if role in self.specs][:1]
        roles = start + answers[: 2 if "rejected" in answers else 1]
        each = (self.filled if role == "prompt" and self.filled else [self.specs[role]] for role in roles)
        return list(dict.fromkeys(spec for specs in each for spec in specs))

    @property
    def filled(self) -> list[str]:
        return [key for key in self.parts if self.record[key] not in ("", None)]

    def take(self, role: str, key: str) -> None:
        self.values[role], self.specs[role] = self.record[key], key
        self.used.add(key)

    def drop(self, role: str) -> None:
        del self.values[role]
        self.used.discard(self.specs.pop(role))


@functools.lru_cache(256)
def _candidates(keys: tuple[Any, ...]) -> dict[str, list[str]]:
    """For records with these keys, those that may hold each role, the best first."""
    by_name = {squashed(key): key for key in keys}
    found = {role: [by_name[n] for n in map(squashed, usual) if n in by_name] for role, usual in _LOOKED_FOR.items()}
    return {role: own for role, own in found.items() if own}


class Shapes:
    def __init__(
        self, fields: Mapping[str, str | None], tidier: Tidier, system: str | None, plain: bool, all_loss: bool = False
    ) -> None:
        self._fields = {role: field_for(spec, role) for role, spec in fields.items() if spec is not None}
        self._tidier, self._system, self._plain, self._all_loss = tidier, system, plain, all_loss
        self._chosen_by_user = bool(fields)
        self.roots = NAMES.union(*(field.roots for field in self._fields.values()))
        self._ruled_out = {other for role in self._fields for other in _RULES_OUT.get(role, ())} | set(fields)

    def find(self, record: dict[str, Any]) -> Found:
        found = Found(record)
        usual = {role: keys for role, keys in _candidates(tuple(record)).items() if role not in self._ruled_out}
        for role, keys in usual.items():
            if role in names.CHAT and (key := next((k for k in keys if _fits(role, k, record[k])), None)):
                found.take(role, key)
        for key in usual.get("extras", ()):
            found.extras[squashed(key)] = record[key]
            found.used.add(key)
        for role, named in self._fields.items():
            if role not in _OPTIONAL or named.present(record):
                found.values[role], found.specs[role] = named.get(record), named.spec
                found.used.update(key for key in record if squashed(key) in map(squashed, named.roots))
        values = found.values
        if "messages" in values:
            self._beside_messages(found)
        elif "prompt" in values:
            self._read_prompt(found, usual.get("parts", []))
            if "completion" not in values and "chosen" not in values and "completion" in usual:
                found.extras["blank"] = True
        if "rejected" in values and "chosen" not in values:
            _choose_the_answer(found)
        if "context" in values and "context" not in self._fields and not (found.is_finished and found.is_chat):
            found.drop("context")  # it is among the parts of the prompt
            found.used.update(found.parts)
        return found

    def _beside_messages(self, found: Found) -> None:
        values = found.values
        is_transcript = isinstance(values["messages"], str) and turns.is_transcript(values["messages"])
        if is_transcript and isinstance(values.get("system"), str):
            values["system"] = turns.without_speaker(values["system"])
        values["messages"] = stored = turns.messages_of(values["messages"], found.specs["messages"])
        answered = not stored or role_of(stored[-1]) == "assistant"
        if answered and "completion" in values and "completion" not in self._fields:
            found.drop("completion")  # a copy of the last answer, or its result
        if stored and answered and "chosen" in values:
            sides = (turns.said_in(turns.as_list(values.get(side))).strip() for side in ("chosen", "rejected"))
            if turns.said_in(stored[-1]).strip() in sides:
                values["messages"] = stored[:-1]
        if "prompt" in values:
            found.drop("prompt")

    def _read_prompt(self, found: Found, parts: list[str]) -> None:
        """Joins the parts of a prompt that is text."""
        values, record, main = found.values, found.record, found.specs["prompt"]
        given = values["prompt"]
        values["prompt"] = turns.as_list(given)
        if isinstance(given, dict) and is_conversation(values["prompt"]) and given.get("tools"):
            values.setdefault("tools", given["tools"])
        if len(parts) > 1 and not is_conversation(values["prompt"]):
            found.parts, texts = usual_parts(record, parts, main)
            if not texts or (main not in found.parts and all(squashed(key) in names.CONTEXT for key in texts)):
                found.parts, texts = [*found.parts, main], texts | {main: as_part(given)}  # the only question there is
            found.used.discard(main)
            found.used.update(found.parts)
            if list(texts) != [main]:
                values["prompt"] = "\n\n".join(texts.values())

    def is_undesirable(self, found: Found) -> bool:
        """KTO marks bad answers so. Under the name `label`, a 0 or "no" may also be a class."""
        label = found.values.get("label")
        label = label.strip().lower() if isinstance(label, str) else label
        if label is False or label == "false":
            return True
        return label is not None and self.label_is_certain(found) and (flag_of(label) is False or label in _BAD_LABELS)

    def label_is_certain(self, found: Found) -> bool:
        of_kto = "messages" in found.specs or squashed(found.specs.get("completion")) == "completion"
        return of_kto or "label" in self._fields or squashed(found.specs.get("label")) != "label"

    def has_weight(self, found: Found) -> bool:
        """False for a record of weight 0."""
        weight = found.values.get("weight")
        if weight is None or weight == "":
            return True
        if (flag := flag_of(weight)) is None:
            raise BadRecord(
                f'its "{printable(found.specs["weight"])}" is {weight!r:.40}, and a loss mask is on or off. '
                f"Use 0 or 1. If this is no weight of the loss, set {self.line(found, weight=None)}."
            )
        return flag

    def line(self, found: Found, **changes: str | list[str] | None) -> str:
        """The `fields` line that reads records as they are read now, but for the changes.

        It names a prompt only to change it, since other records may have more parts than this one.
        """
        roles = ["messages", *(("chosen", "rejected") if found.is_pair or "chosen" in found.specs else ["completion"])]
        roles += ["context"] + ([] if found.is_pair or "chosen" in changes else ["reasoning"])
        specs: dict[str, str | list[str] | None] = {role: found.specs[role] for role in roles if role in found.specs}
        if "chosen" in specs and specs["chosen"] == specs.get("messages"):
            del specs["chosen"]
        specs |= {role: named.spec for role, named in self._fields.items()} | changes
        if "chosen" in changes:
            specs.pop("completion", None)
        return fields_line({role: specs[role] for role in ROLES if role in specs})

    def conversation(self, found: Found, answer: str, counts: Counter[str]) -> Conversation:
        """`answer` is the role that ends it: completion, chosen or rejected."""
        values = found.values
        if not found.is_chat:
            remedy = advice.advise(found.record, as_text=False, as_chat=True)
            raise BadRecord(f"no conversation found (fields: {advice.listed(found.record)}). {remedy}")
        result = Conversation(tools=read_tools(values.get("tools")))
        for messages, trained in self._stored(found, answer):
            for message in messages:
                self._tidier.add(result, message, counts, trained)
        if result.masks and not self._chosen_by_user:
            raise BadRecord(self._about_mask(found, *result.masks[0]))
        for name, media in found.extras.items():
            if name in names.MEDIA and media not in ("", [], None):
                self._tidier.media(f'the field "{name}"', counts, len(media) if isinstance(media, list) else 1)
                for message in result.messages:
                    message["content"] = _PLACEHOLDER.sub("", message["content"])
        self._add_fields(found, result, counts)
        arguments = decoded(found.extras.get("chattemplatekwargs") or {}, "chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise BadRecord("chat_template_kwargs is not an object. Mend it.")
        result.arguments = arguments
        return result

    def _add_fields(self, found: Found, result: Conversation, counts: Counter[str]) -> None:
        """Puts the record's context, reasoning and system prompt among its messages, unless they are there."""
        values, messages = found.values, result.messages
        if (context := as_part(values.get("context"))) and context.strip() not in turns.said_in(messages):
            for message in [message for message in messages if message["role"] == "user"][:1]:
                message["content"] = f"{context}\n\n{message['content']}"
        if (
            (reasoning := values.get("reasoning"))
            and not found.is_pair
            and role_of([*messages, None][-2]) == "assistant"
        ):
            reasoning = turns.text_of(reasoning, "reasoning")
            if not split_reasoning(messages[-1])[0] and reasoning.strip() not in messages[-1]["content"]:
                self._tidier.give_reasoning(messages[-1], reasoning, counts)
        system = values.get("system") or self._system
        if system and not any(message["role"] in ("system", "developer") for message in messages[:1]):
            text = turns.said_in(system) if isinstance(system, dict | list) else turns.text_of(system, "system")
            result.put_first({"role": "system", "content": text or turns.text_of(system, "system")})
            result.own_system = bool(values.get("system"))
        if (
            result.tools
            and messages
            and messages[0]["role"] == "system"
            and lists_tools(messages[0]["content"], result.tools)
        ):
            result.tools = None

    def _about_mask(self, found: Found, key: str, value: Any) -> str:
        if isinstance(value, list | dict):
            remedy = 'Give the content as blocks of text, with "train": false on those that are not to be trained.'
        elif means_not_to_train(key):
            remedy = 'If true marks what is not to be trained, rename it to "masked".'
        else:
            remedy = f"If 0 or false marks what is not to be trained, set {self.line(found, weight=key)}."
        cause = f'a message has "{printable(key[:40])}", which looks like a loss mask'
        return f"{cause}. {remedy} To ignore it, set {self.line(found)}."

    def _stored(self, found: Found, answer: str) -> list[tuple[list[Any], bool]]:
        """Runs of stored messages, each with whether the answers in it are trained."""
        values = found.values
        if "messages" in values:
            start = [(values["messages"], True)]
            if answer not in values:
                return start
        elif "prompt" in values:
            prompt = values["prompt"]
            if not is_conversation(prompt):
                content = prompt if turns.is_content(prompt) else as_part(prompt) or turns.text_of(prompt, "prompt")
                prompt = [{"role": "user", "content": content}]
            # What the assistant says within a prompt is context. `loss: all` trains context too.
            start = [(turns.messages_of(found.extras.get("history") or [], "history"), True), (prompt, self._all_loss)]
        else:
            other = values.get("chosen" if answer == "rejected" else "rejected")
            return [(self._without_prompt(values[answer], other), True)]
        end = self._answer(found, answer, turns.said_in(start[-1][0]))
        # An answer that is a whole conversation brings its own prompt.
        whole = len(end) > 1 and role_of(end[0]) in ("system", "user")
        return [(end, True)] if whole else [*start, (end, True)]

    def _answer(self, found: Found, role: str, prompt: str) -> list[Any]:
        given = found.values[role]
        asked = found.record.get(found.specs.get("prompt", ""))
        if not isinstance(given, str) and (cause := wrapping({"prompt": asked, role: given})):
            raise BadRecord(cause)  # a whole table, and no answer in JSON
        value = turns.as_list(given, objects=role != "completion")
        if is_conversation(value):
            # Asked for a dialogue in JSON, the assistant writes one. It does not replace the prompt.
            goes_on = role_of(value[0]) == "assistant" or found.is_finished or role != "completion"
            if (
                goes_on
                or turns.said_in(value[:-1]).strip().endswith(prompt.strip())
                or prompt.strip() == turns.said_in(value[0]).strip()
            ):
                return list(value)
            value = given
        spec = found.specs[role]
        if (
            isinstance(value, list)
            and value
            and all(isinstance(item, str) for item in value)
            and role not in self._fields
        ):
            lines = f"To train the first, set {self.line(found, **{role: f'{spec}.0'})}."
            if len(value) > 1 and role == "completion":
                pair = self.line(found, chosen=f"{spec}.0", rejected=f"{spec}.1")
                lines = f"If they are ranked, the best first, set {pair}. {lines}"
            raise BadRecord(f'"{spec}" is a list of texts. {lines} To train the list as JSON, set {self.line(found)}.')
        if isinstance(value, dict) and role not in self._fields and (inner := _text_inside(value)):
            raise BadRecord(
                f'"{spec}" is an object with a text in it. To train that text, set '
                f"{self.line(found, **{role: f'{spec}.{inner}'})}. To train the object as JSON, set {self.line(found)}."
            )
        content = value if turns.is_content(value) else "" if value is None else turns.text_of(value, role)
        return [{"role": "assistant", "content": content}]

    def _without_prompt(self, answer: Any, other: Any) -> list[Any]:
        if not isinstance(answer := turns.as_list(answer, objects=True), str):
            return turns.messages_of(answer, "chosen")
        if self._plain and isinstance(other, str):
            common = os.path.commonprefix([answer, other])  # noqa: RUF071 (texts, not paths)
            cut = max(map(common.rfind, " \n")) + 1  # whole words
            return [{"role": "user", "content": answer[:cut]}, {"role": "assistant", "content": answer[cut:]}]
        if (messages := turns.dialogue_of(answer)) is None:
            raise BadRecord("the record has no prompt. Set fields: {prompt: NAME}, or template: none for plain text.")
        return messages


def _fits(role: str, key: str, value: Any) -> bool:
    """Whether a field with a usual name for this role has a value of its sort."""
    if value is None:
        return False
    if role == "messages":
        return is_conversation(turns.as_list(value)) if squashed(key) == "contents" else turns.is_list(value)
    if role == "context":
        return isinstance(value, str) and is_prose(value)
    if role == "reasoning":  # not "on", "high" or "deductive"
        return isinstance(value, str) and not re.fullmatch(r"[A-Za-z_-]*", value.strip())
    if role == "rejected":  # not a flag
        return not isinstance(value, bool)
    return True


def _text_inside(value: dict[str, Any]) -> str | None:
    """The path of the text in an object such as {"text": ["Paris"], "answer_start": [4]}."""
    for key in CONTENT_KEYS[:2] + CONTENT_KEYS[3:4]:
        if isinstance(inner := value.get(key), str | list) and inner:
            return key if isinstance(inner, str) else f"{key}.0"
    return None


def _choose_the_answer(found: Found) -> None:
    """Beside a rejected answer, the record's own is the chosen one."""
    values, specs = found.values, found.specs
    if flag_of(values["rejected"]) is not None and squashed(specs["rejected"]) == "rejected":
        found.drop("rejected")
    elif "completion" in values:
        values["chosen"], specs["chosen"] = values.pop("completion"), specs.pop("completion")
    elif values.get("messages") and role_of(values["messages"][-1]) == "assistant":
        values["chosen"], specs["chosen"] = values["messages"][-1:], specs["messages"]
        values["messages"] = values["messages"][:-1]
