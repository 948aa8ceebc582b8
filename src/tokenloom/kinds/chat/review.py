"""Asks about the fields that a conversation leaves out, where they may belong in it or decide whether it is trained."""

import contextlib
from typing import Any

from tokenloom.errors import BadFile, BadRecord, printable
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.roles import RoleFinder, RoleValues
from tokenloom.kinds.unused_fields import (
    FIRST_VALUES,
    Leftover,
    Usage,
    find_leftovers,
    flag_of,
    hides_something,
    means_not_to_train,
    quoted,
    texts_in,
    words_of,
)
from tokenloom.read.names import squashed

_OF_AN_ANSWER = frozenset(
    {*field_names.CHAT["completion"], "explanation", "steps", "justification", "reply", "attempt"}
)
_OF_A_THOUGHT = frozenset(field_names.REASONING)
_OF_A_BAD_ANSWER = frozenset({"wrong", "bad", "incorrect", "worse", "negative", "rejected", "dispreferred", "losing"})


class ChatReviewer:
    def __init__(self, finder: RoleFinder, taken: frozenset[str], asks: bool, first: list[Any]) -> None:
        """`taken` are the squashed names that other keys use. Once `fields` is written, it `asks` nothing."""
        self._finder, self._taken, self._asks = finder, taken, asks
        self._passed = frozenset(left.name for left in self._leftovers(first) if _prose_in(left) is None)

    def _find(self, record: Any) -> RoleValues | None:
        with contextlib.suppress(BadRecord):  # reported when the record is encoded
            if (found := self._finder.find(record)).is_chat:
                return found
        return None

    def _usage(self, record: Any) -> Usage | None:
        if (found := self._find(record)) is None:
            return None
        if found.is_finished:
            return found.used, None
        roles = ("system", "prompt", "reasoning", "completion", "chosen", "rejected")
        values = [found.values[role] for role in roles if found.values.get(role) is not None]
        texts = [text for value in values for text in (*texts_in(value), str(value))]
        answer = found.values.get("completion")
        # Some files also have the whole sample as one text.
        rendered = [name for name in record if squashed(name) == "text" and str(answer).strip() in str(record[name])]
        return [*found.used, *rendered], "".join(texts)

    def _leftovers(self, records: list[Any]) -> list[Leftover]:
        return find_leftovers(records, self._usage, self._taken)

    def __call__(self, records: list[Any], opening: bool) -> list[str]:
        leftovers = self._leftovers(records)
        if self._asks:
            judged = [left for left in leftovers if opening or left.name not in self._passed]
            prose = {left.name: at for left in judged if (at := _prose_in(left)) is not None}
            masks = {left.name: at for left in leftovers if (at := _mask_in(records, left.name)) is not None}
            masks |= self._doubtful_label(records) if opening else {}
            if prose or masks:
                at = min((prose | masks).values())
                found = self._finder.find(records[at])
                raise BadFile(_question(self._finder, found, self._parts(records), list(prose), list(masks)), at)
        return [left.name for left in leftovers]

    def _parts(self, records: list[Any]) -> list[str]:
        """The fields that make the prompt in any of these records, in their order."""
        flat = (found for found in map(self._find, records) if found and not found.is_finished)
        parts = {key for found in flat for key in found.parts or [found.specs["prompt"]]}
        return sorted(parts, key=lambda key: list(map(squashed, field_names.PROMPT_PARTS)).index(squashed(key)))

    def _doubtful_label(self, records: list[Any]) -> dict[str, int]:
        """A `label` of only 0 and 1 may be a class, or may mark the bad answers."""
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


def _prose_in(left: Leftover) -> int | None:
    """Choices belong to a question, however short they are."""
    return left.first_prose(always=squashed(left.name) in map(squashed, field_names.CHOICES["choices"]))


def _mask_in(records: list[Any], name: str) -> int | None:
    """The first record that this field would keep from being trained. A number such as a loss only happens to be 0."""
    if not any(hides_something(name, value) for value in (False, True, [0])):
        return None
    values = [record.get(name) for record in records]
    if any(isinstance(value, int | float | str) and value != "" and flag_of(value) is None for value in values):
        return None
    return next((number for number, value in enumerate(values) if hides_something(name, value)), None)


def _question(finder: RoleFinder, found: RoleValues, parts: list[str], prose: list[str], masks: list[str]) -> str:
    """One line takes all that can be taken, so that following it leaves no second question unasked."""
    causes, changes, where = [], dict[str, str | list[str] | None](), ""
    has_answer = "completion" in found.specs
    bad = [name for name in prose if has_answer and not _OF_A_BAD_ANSWER.isdisjoint(words_of(name))]
    answers = [name for name in prose if has_answer and not _OF_AN_ANSWER.isdisjoint(words_of(name))]
    thoughts = [name for name in prose if has_answer and not _OF_A_THOUGHT.isdisjoint(words_of(name))][:1]
    answers, places = [name for name in answers if name not in thoughts], []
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
    if prose:
        causes.append(f"{quoted(prose)} would be left out of the sample, and is not metadata")
    if masks:
        causes.append(f"{quoted(masks)} may mark what is not to be trained")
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
    remedy = f"To use it {' and '.join(places)}, set {finder.line(found, **changes)}{where}."
    if not usable:
        remedy = 'To use it, give each record or message one "weight" of 0 or 1.'
    return f"{', and '.join(causes)}. {remedy} To ignore it, set {finder.line(found)}."
