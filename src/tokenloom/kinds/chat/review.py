"""Checks the fields that conversations leave unused, and asks about any that look like content or a loss mask."""

import contextlib
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.roles import RoleFinder, RoleValues
from tokenloom.kinds.map_advice import Misshapen, Reshape, joined_fields
from tokenloom.kinds.unused_fields import (
    FIRST_VALUES,
    UnusedField,
    Usage,
    find_unused_fields,
    flag_of,
    looks_like_mask,
    means_not_to_train,
    quoted,
    texts_in,
    words_of,
)
from tokenloom.read.names import squashed

_ANSWER_WORDS = frozenset(
    {*field_names.CHAT["completion"], "explanation", "steps", "justification", "reply", "attempt"}
)
_REASONING_WORDS = frozenset(field_names.REASONING)
_BAD_ANSWER_WORDS = frozenset({"wrong", "bad", "incorrect", "worse", "negative", "rejected", "dispreferred", "losing"})


class ChatReviewer:
    """Implements `Encoder.review` for chat and pairs."""

    def __init__(self, finder: RoleFinder, taken: frozenset[str], asks: bool, first: list[Any]) -> None:
        """Notes which unused fields of `first`, the source's first records, are harmless.

        `taken` are the squashed names that other keys use. `asks` is false once `fields` is set: nothing is then
        refused.
        """
        self._finder = finder
        self._taken = taken
        self._asks = asks
        self._harmless = frozenset(left.name for left in self._leftovers(first) if _first_prose_record(left) is None)

    def _find(self, record: Any) -> RoleValues | None:
        with contextlib.suppress(BadRecord):  # reported when the record is encoded
            if (found := self._finder.find(record)).is_chat:
                return found
        return None

    def _usage(self, record: Any) -> Usage | None:
        """The fields that the record's conversation uses, and its text. None if it has no conversation."""
        if (found := self._find(record)) is None:
            return None
        if found.has_message_list:
            return found.used, None
        roles = ("system", "prompt", "reasoning", "completion", "chosen", "rejected")
        values = [found.values[role] for role in roles if found.values.get(role) is not None]
        texts = [text for value in values for text in (*texts_in(value), str(value))]
        answer = found.values.get("completion")
        # Some files also have the whole sample as one text.
        rendered = [name for name in record if squashed(name) == "text" and str(answer).strip() in str(record[name])]
        return [*found.used, *rendered], "".join(texts)

    def _leftovers(self, records: list[Any]) -> list[UnusedField]:
        return find_unused_fields(records, self._usage, self._taken)

    def __call__(self, records: list[Any], opening: bool) -> list[str]:
        """The names of the unused fields. Raises BadFile if one looks like content or a mask."""
        leftovers = self._leftovers(records)
        if self._asks:
            judged = [left for left in leftovers if opening or left.name not in self._harmless]
            prose = {left.name: at for left in judged if (at := _first_prose_record(left)) is not None}
            masks = {
                left.name: at for left in leftovers if (at := _first_masked_record(records, left.name)) is not None
            }
            if opening:
                masks |= self._doubtful_label(records)
            if prose or masks:
                at = min((prose | masks).values())
                found = self._finder.find(records[at])
                question, reshape = _question(
                    self._finder, found, self._prompt_fields(records), list(prose), list(masks)
                )
                raise Misshapen(question, at, reshape)
        return [left.name for left in leftovers]

    def _prompt_fields(self, records: list[Any]) -> list[str]:
        """The fields that make the prompt in any of these records, in their order."""
        flat = (found for found in map(self._find, records) if found and not found.has_message_list)
        parts = {key for found in flat for key in found.parts or [found.specs["prompt"]]}
        return sorted(parts, key=lambda key: list(map(squashed, field_names.PROMPT_PARTS)).index(squashed(key)))

    def _doubtful_label(self, records: list[Any]) -> dict[str, int]:
        """A label field that holds only 0 and 1, with its first 0: a class, or a mark of bad answers."""
        doubts: dict[str, int] = {}
        for number, found in enumerate(map(self._find, records[:FIRST_VALUES])):
            label = None if found is None else found.values.get("label")
            if found is None or label is None or found.is_pair or self._finder.label_is_certain(found):
                continue
            flag = False if label in (-1, "-1") else flag_of(label)
            if flag is None or squashed(found.specs["label"]) in self._taken:
                return {}
            if not flag and not self._finder.is_undesirable(found):
                doubts.setdefault(found.specs["label"], number)
        return doubts


def _first_prose_record(left: UnusedField) -> int | None:
    """The first record in which an unused field is prose. Choices count as prose, however short they are."""
    return left.first_prose(always=squashed(left.name) in map(squashed, field_names.CHOICES["choices"]))


def _first_masked_record(records: list[Any], name: str) -> int | None:
    """The first record that this field, read as a mask, would keep from being trained.

    None if any value is not a flag: a number such as a loss only happens to be 0.
    """
    if not any(looks_like_mask(name, value) for value in (False, True, [0])):
        return None
    values = [record.get(name) for record in records]
    if any(isinstance(value, int | float | str) and value != "" and flag_of(value) is None for value in values):
        return None
    return next((number for number, value in enumerate(values) if looks_like_mask(name, value)), None)


def _question(
    finder: RoleFinder, found: RoleValues, parts: list[str], prose: list[str], masks: list[str]
) -> tuple[str, Reshape | None]:
    """The message about unused fields of `prose` and possible `masks`, and a map that takes the prose.

    It suggests one `fields` line for all of them, so that following it does not lead to a second question.
    """
    causes = []
    changes = dict[str, str | list[str] | None]()
    where = ""
    # 1. Guess from its name where each field of prose belongs.
    has_answer = "completion" in found.specs
    bad = [name for name in prose if has_answer and not _BAD_ANSWER_WORDS.isdisjoint(words_of(name))]
    answers = [name for name in prose if has_answer and not _ANSWER_WORDS.isdisjoint(words_of(name))]
    thoughts = [name for name in prose if has_answer and not _REASONING_WORDS.isdisjoint(words_of(name))][:1]
    answers = [name for name in answers if name not in thoughts]
    places = []
    if thoughts and not bad:
        changes["reasoning"] = thoughts[0]
        places.append("as the reasoning")
    if others := [name for name in prose if name not in bad + answers + thoughts]:
        changes["prompt"] = [*parts, *others]
        places.append("in the prompt")
    if bad:
        changes |= {"chosen": found.specs["completion"], "rejected": bad[0]}
        places.append("as the rejected answer of a pair")
    elif answers:
        changes["completion"] = [found.specs["completion"], *answers]
        places.append("after the answer")
    reshape = None if masks else _reshape(found, changes)
    # 2. Say what is wrong.
    if prose:
        causes.append(f"{quoted(prose)} would be left out of the sample, and is not metadata")
    if masks:
        causes.append(f"{quoted(masks)} may mark what is not to be trained")
    # 3. Add the masks to the remedy. `fields` can name only one weight, and no list or object.
    usable = True
    for name in masks:
        if isinstance(found.record.get(name), list | dict):
            usable = False
        elif means_not_to_train(name):
            where = f" and where: {{{printable(name)}: false}}"
            places.append("to leave out the records where it is true")
        else:
            usable &= "weight" not in changes
            changes["label" if name == found.specs.get("label") else "weight"] = name
            places.append("to leave out the records where it is 0 or false")
    remedy = f"To use it {' and '.join(places)}, set {finder.suggest_fields(found, **changes)}{where}."
    if not usable:
        remedy = 'To use it, give each record or message one "weight" of 0 or 1.'
    return f"{', and '.join(causes)}. {remedy} To ignore it, set {finder.suggest_fields(found)}.", reshape


def _reshape(found: RoleValues, changes: dict[str, str | list[str] | None]) -> Reshape | None:
    """The map that does what these changes to `fields` would. Each role goes under the name that wins for it."""
    entries = {}
    for role, names in changes.items():
        if (text := joined_fields(found.record, [names] if isinstance(names, str) else names or [])) is None:
            return None
        entries[found.specs.get(role, field_names.CHAT[role][0])] = text
    if "prompt" in changes:  # its parts are in one field now
        entries |= {name: "None" for name in found.parts if name not in entries}
    return Reshape(entries, keeps_others=True)
