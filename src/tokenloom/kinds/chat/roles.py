"""Finds which field of a record plays which role: messages, prompt, completion, system and so on.

Each record is read by its own fields, so one source may mix shapes.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat import turn_formats
from tokenloom.kinds.chat.prompt_parts import as_part, field_for, find_prompt_parts
from tokenloom.kinds.chat.weights import allowed_weights, read_weight
from tokenloom.kinds.unused_fields import fields_line, flag_of, is_prose
from tokenloom.read import Field
from tokenloom.read.messages import is_conversation, role_of
from tokenloom.read.names import squashed

ROLES = tuple(field_names.CHAT)
_LOOKED_FOR = field_names.CHAT | {"parts": field_names.PROMPT_PARTS, "extras": field_names.CHAT_EXTRAS}
NAMES = frozenset(name for usual in _LOOKED_FOR.values() for name in usual)
_OPTIONAL = ("system", "tools", "context", "reasoning", "weight")
# What is named for one way to hold a conversation rules out the others.
_RULES_OUT = {
    "messages": ("prompt", "completion", "context", "reasoning"),
    "prompt": ("messages", "parts", "context"),
    "completion": ("messages", "chosen", "reasoning"),
}
_BAD_LABELS = (-1, "-1", "undesirable", "bad", "rejected", "incorrect", "wrong")


@dataclass(slots=True)
class RoleValues:
    """A record's values by role, and the fields that they came from."""

    record: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)
    specs: dict[str, str] = field(default_factory=dict)
    """For each role, the field or pattern that `fields` would name."""
    used: set[str] = field(default_factory=set)
    """The keys of the record that were used."""
    parts: list[str] = field(default_factory=list)
    """The fields that make a prompt of text, blank ones too."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The history, the template's arguments and media, by their squashed names."""
    has_blank_answer: bool = False
    """Whether the record has a prompt, and a field for the answer that is null."""

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.values and "rejected" in self.values

    @property
    def answer_role(self) -> str:
        """The role that holds the answer to train on, if the record has one."""
        return "chosen" if "chosen" in self.values else "completion"

    @property
    def is_chat(self) -> bool:
        """Whether the roles that were found are enough for a conversation."""
        has = self.values.keys()
        return "messages" in has or "chosen" in has or has >= {"prompt", "completion"}

    @property
    def has_message_list(self) -> bool:
        """Whether the record brings its turns as messages, and not in fields of text."""
        return "messages" in self.values or "prompt" not in self.values or is_conversation(self.values["prompt"])

    def source_fields(self, answers: Iterable[str]) -> list[str]:
        """The names of the fields that make the conversation, for counting records by shape.

        Of the roles in `answers`, the first that the record has is used, or both sides of a pair.
        """
        answers = [role for role in answers if role in self.specs]
        start = [role for role in ("messages", "prompt") if role in self.specs][:1]
        roles = start + answers[: 2 if "rejected" in answers else 1]
        each = (self.filled_parts if role == "prompt" and self.filled_parts else [self.specs[role]] for role in roles)
        return list(dict.fromkeys(spec for specs in each for spec in specs))

    @property
    def filled_parts(self) -> list[str]:
        """The prompt's parts that are not blank."""
        return [key for key in self.parts if self.record[key] not in ("", None)]

    def take(self, role: str, key: str) -> None:
        """Assigns the record's field `key` to a role."""
        self.values[role] = self.record[key]
        self.specs[role] = key
        self.used.add(key)

    def drop(self, role: str) -> None:
        """Takes a role's field away again, so that it counts as unused."""
        del self.values[role]
        self.used.discard(self.specs.pop(role))


@functools.lru_cache(256)
def _candidates(keys: tuple[Any, ...], ruled_out: frozenset[str]) -> dict[str, list[str]]:
    """For records with these keys, those that may hold each role that is not ruled out, the best first."""
    by_name = {squashed(key): key for key in keys}
    found = {role: [by_name[n] for n in map(squashed, usual) if n in by_name] for role, usual in _LOOKED_FOR.items()}
    return {role: own for role, own in found.items() if own and role not in ruled_out}


class RoleFinder:
    """Assigns a record's fields to roles: as the source's `fields` key says, and else by their usual names."""

    def __init__(self, fields: Mapping[str, str | None]) -> None:
        self._fields = {role: field_for(spec, role) for role, spec in fields.items() if spec is not None}
        self.roots = NAMES.union(*(field.roots for field in self._fields.values()))
        self._ruled_out = frozenset(fields).union(*(_RULES_OUT.get(role, ()) for role in self._fields))

    def find(self, record: dict[str, Any]) -> RoleValues:
        """The record's values by role. Raises BadRecord if a named field is missing or cannot be read."""
        usual = _candidates(tuple(record), self._ruled_out)
        if len(usual) == 1 and "messages" in usual and not self._fields:  # as a rule, in chats
            key = usual["messages"][0]
            if type(stored := record[key]) is list and is_conversation(stored):
                return RoleValues(record, {"messages": stored.copy()}, {"messages": key}, {key}, [], {})
        found = RoleValues(record)
        # 1. Take the best field with a usual name, for each role that `fields` leaves open.
        for role, keys in usual.items():
            for key in keys if role in field_names.CHAT else ():
                if _fits_role(role, key, record[key]):
                    found.take(role, key)
                    break
        for key in usual.get("extras", ()):
            found.extras[squashed(key)] = record[key]
            found.used.add(key)
        # 2. Take the fields that `fields` names.
        for role, named in self._fields.items():
            if role not in _OPTIONAL or named.present(record):
                found.values[role] = _value_of(named, record)
                found.specs[role] = named.spec
                found.used.update(key for key in record if squashed(key) in map(squashed, named.roots))
        values = found.values
        # 3. Settle the roles that overlap or depend on each other.
        is_flag = "chosen" in values and "chosen" not in self._fields and flag_of(values["chosen"]) is not None
        if is_flag and ("completion" in values or "rejected" not in values):  # it marks the record's own answer
            found.drop("chosen")
        if "messages" in values:
            self._read_messages(found)
        elif "prompt" in values:
            self._read_prompt(found, usual.get("parts", []))
            if "completion" not in values and "chosen" not in values and "completion" in usual:
                found.has_blank_answer = True
        if "rejected" in values and "chosen" not in values:
            _use_answer_as_chosen(found)
        if "context" in values and "context" not in self._fields and not (found.has_message_list and found.is_chat):
            found.drop("context")  # it is among the parts of the prompt
            found.used.update(found.parts)
        return found

    def _read_messages(self, found: RoleValues) -> None:
        """Parses the `messages` field, and drops a prompt or an answer beside it that repeats it."""
        values = found.values
        is_transcript = isinstance(values["messages"], str) and turn_formats.is_transcript(values["messages"])
        if is_transcript and isinstance(values.get("system"), str):
            values["system"] = turn_formats.without_speaker(values["system"])
        values["messages"] = stored = turn_formats.messages_of(values["messages"], found.specs["messages"])
        answered = not stored or role_of(stored[-1]) == "assistant"
        if answered and "completion" in values and "completion" not in self._fields:
            found.drop("completion")  # a copy of the last answer, or its result
        if stored and answered and "chosen" in values:
            sides = (
                turn_formats.all_text(turn_formats.as_messages(values.get(side))).strip()
                for side in ("chosen", "rejected")
            )
            if turn_formats.all_text(stored[-1]).strip() in sides:
                values["messages"] = stored[:-1]
        if "prompt" in values:
            found.drop("prompt")

    def _read_prompt(self, found: RoleValues, parts: list[str]) -> None:
        """Parses a prompt that holds messages, or joins the parts of one that is text."""
        values = found.values
        record = found.record
        main = found.specs["prompt"]
        given = values["prompt"]
        values["prompt"] = turn_formats.as_messages(given)
        if isinstance(given, dict) and is_conversation(values["prompt"]) and given.get("tools"):
            values.setdefault("tools", given["tools"])
        if len(parts) > 1 and not is_conversation(values["prompt"]):
            found.parts, texts = find_prompt_parts(record, parts, main, values.get("completion"))
            if not texts or (main not in found.parts and all(squashed(key) in field_names.CONTEXT for key in texts)):
                # The main field is the only question there is.
                found.parts = [*found.parts, main]
                texts = texts | {main: as_part(given)}
            found.used.update(found.parts)
            if list(texts) != [main]:
                values["prompt"] = "\n\n".join(texts.values())

    def is_undesirable(self, found: RoleValues) -> bool:
        """Whether the record's label marks a bad answer, as in KTO data.

        False always does. A 0 or "no" may also be a class, so it counts only if `label_is_certain`.
        """
        label = found.values.get("label")
        label = label.strip().lower() if isinstance(label, str) else label
        if label is False or label == "false":
            return True
        return label is not None and self.label_is_certain(found) and (flag_of(label) is False or label in _BAD_LABELS)

    def label_is_certain(self, found: RoleValues) -> bool:
        """Whether the label surely judges the answer, by its name, the record's shape or `fields`."""
        of_kto = "messages" in found.specs or squashed(found.specs.get("completion")) == "completion"
        return of_kto or "label" in self._fields or squashed(found.specs.get("label")) != "label"

    def weight(self, found: RoleValues) -> float:
        """The record's weight. Raises BadRecord for a value that is none."""
        given = found.values.get("weight")
        if given is None or given == "":
            return 1.0
        key = found.specs["weight"]
        is_named = "weight" in self._fields
        if (weight := read_weight(key, given, is_named)) is None:
            raise BadRecord(
                f'its "{printable(key)}" is {given!r:.40}, {allowed_weights(key, is_named)} '
                f"If this is no weight of the loss, set {self.suggest_fields(found, weight=None)}."
            )
        return weight

    def has_weight(self, found: RoleValues) -> bool:
        """For a kind whose records all count the same: False for one of weight 0. Refuses all but 0 and 1."""
        if (weight := self.weight(found)) not in (0, 1):
            raise BadRecord(
                f'its "{printable(found.specs["weight"])}" is {weight:g}, and pairs and prompts have no weights. '
                f"Use 0 or 1. To go without it, set {self.suggest_fields(found, weight=None)}, and keep it as a column "
                "if your own loss needs it."
            )
        return bool(weight)

    def suggest_fields(self, found: RoleValues, **changes: str | list[str] | None) -> str:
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


def _value_of(named: Field, record: dict[str, Any]) -> Any:
    """The value of a named field. Item 0 of an empty list of completions is None, and no error."""
    listed, _, place = named.spec.rpartition(".")
    if (
        named.role == "completion"
        and place == "0"
        and "{" not in listed
        and Field(listed, named.role).get(record) == []
    ):
        return None
    return named.get(record)


def _fits_role(role: str, key: str, value: Any) -> bool:
    """Whether a field with a usual name for this role has a value of its sort."""
    if value is None:
        return False
    if role == "messages":
        return (
            is_conversation(turn_formats.as_messages(value))
            if squashed(key) == "contents"
            else turn_formats.holds_messages(value)
        )
    if role == "context":
        return isinstance(value, str) and is_prose(value)
    if role == "reasoning":  # not "on", "high" or "deductive"
        return isinstance(value, str) and not re.fullmatch(r"[A-Za-z_-]*", value.strip())
    if role == "rejected":  # not a flag
        return not isinstance(value, bool)
    return True


def _use_answer_as_chosen(found: RoleValues) -> None:
    """For a record with a rejected answer and no chosen one, makes its own answer the chosen one."""
    values = found.values
    specs = found.specs
    if flag_of(values["rejected"]) is not None and squashed(specs["rejected"]) == "rejected":
        found.drop("rejected")
    elif "completion" in values:
        values["chosen"] = values.pop("completion")
        specs["chosen"] = specs.pop("completion")
    elif values.get("messages") and role_of(values["messages"][-1]) == "assistant":
        values["chosen"] = values["messages"][-1:]
        specs["chosen"] = specs["messages"]
        values["messages"] = values["messages"][:-1]
