"""Detects records of choices that would be misread: prose that no role takes, and answers that count from 1."""

import contextlib
from collections.abc import Callable
from typing import Any

from tokenloom.errors import BadRecord
from tokenloom.kinds import field_names
from tokenloom.kinds.choices import values
from tokenloom.kinds.choices.roles import Roles
from tokenloom.kinds.map_advice import Misshapen, Reshape, joined_fields
from tokenloom.kinds.unused_fields import (
    Usage,
    fields_line,
    find_unused_fields,
    has_second_text,
    quoted,
    texts_in,
    words_of,
)
from tokenloom.read.names import squashed

# These give the answer away, so they belong in no input.
_EXPLAINING = frozenset(
    {"explanation", "explanations", "exp", "solution", "justification", "answer", *field_names.REASONING}
)


class ChoicesReviewer:
    """Lists the fields that no role uses, and raises if one holds prose that the model should probably get."""

    def __init__(self, roles_of: Callable[[Any], Roles], taken: frozenset[str], asks: bool, first: list[Any]) -> None:
        """`taken` are the squashed names that other keys use. Without `asks` it only lists, and never raises."""
        self._roles_of = roles_of
        self._taken = taken
        self._asks = asks
        leftovers = find_unused_fields(first, self._usage, taken)
        self._metadata_fields = frozenset(left.name for left in leftovers if left.first_prose() is None)

    def _usage(self, record: Any) -> Usage:
        roles = self._roles_of(record)
        used = [name for name in record if name not in roles.unused]
        beside_text = not roles.has_choices and "text" in map(squashed, used) and not has_second_text(record)
        return used, None if beside_text else "".join(text for name in used for text in texts_in(record[name]))

    def __call__(self, records: list[Any], opening: bool) -> list[str]:
        leftovers = find_unused_fields(records, self._usage, self._taken)
        judged = [left for left in leftovers if self._asks and (opening or left.name not in self._metadata_fields)]
        prose = {
            left.name: at
            for left in judged
            if (at := left.first_prose()) is not None and _EXPLAINING.isdisjoint([*words_of(left.name), left.name])
        }
        if prose:
            at = min(prose.values())
            specs = self._roles_of(records[at]).specs
            state = [*filter(None, [specs.get("state")]), *prose]
            take = fields_line({**specs, "state": state})
            text = joined_fields(records[at], state)
            is_text = "state" not in specs or isinstance(records[at].get(specs["state"]), str)
            leave = fields_line(specs or {"state": None})
            raise Misshapen(
                f"{quoted(prose)} would be left out of the sample, and is not metadata. To give it to the model as "
                f"the state, set {take}. To leave it out, set {leave}.",
                at,
                Reshape({"state": text}, keeps_others=True) if text and is_text else None,
            )
        return [left.name for left in leftovers]


def numbered_answers(
    records: list[Any], read: Callable[[Any], tuple[Any, values.Choices | None]]
) -> tuple[bool, int | None]:
    """Whether some answer is 0, and the first record whose answer is the number of its choices and fits none."""
    has_zero = False
    beyond = None
    for number, record in enumerate(records):
        with contextlib.suppress(BadRecord):
            answer, choices = read(record)
            label = values.read_label(answer)
            if choices is not None and label not in choices.texts and label not in (choices.letters or ()):
                has_zero |= label == "0"
                if beyond is None and label == str(len(choices.texts)):
                    beyond = number
    return has_zero, beyond


def minus_one_is_a_class(labels: set[str | None]) -> bool:
    """Whether -1 is a class, as beside only 1, or -2, or words. Among 0, 1, 2 and so on it means no label."""
    others = {label for label in labels if label not in (None, "-1")}
    return "-1" in labels and (others == {"1"} or not all(str(label).isdecimal() for label in others))
