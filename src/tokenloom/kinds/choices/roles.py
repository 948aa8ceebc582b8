"""Which field of a record plays which role."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.kinds.field_names import CHOICES, CLASSIFIED_TEXT
from tokenloom.kinds.unused_fields import pattern_of
from tokenloom.read import Field

ROLES = tuple(CHOICES)
_COLUMN = re.compile(r"((?:choice|option|ending|answer|sol)[ _]?|)([a-z]|\d{1,2})")


@dataclass(frozen=True)
class Roles:
    """The field that plays each role, in records with one set of field names."""

    fields: dict[str, Field]
    columns: tuple[Field, ...]
    """The fields of the choices, where each choice has its own."""
    state_columns: tuple[Field, ...]
    passed_over: dict[str, str]
    """For a role, another field that could have played it."""
    unused: tuple[str, ...]
    instruction: Field | None
    """A field whose text goes before the question."""

    def get(self, role: str, record: dict[str, Any]) -> Any:
        """The record's value for a role, or None."""
        field = self.fields.get(role)
        return field.get(record) if field and field.present(record) else None

    @property
    def has_choices(self) -> bool:
        return bool(self.columns) or "choices" in self.fields

    @property
    def specs(self) -> dict[str, str]:
        """What `fields` would say of each role."""
        specs = {role: field.spec for role, field in self.fields.items()}
        for role, columns in (("choices", self.columns), ("state", self.state_columns)):
            specs |= {role: ",".join(field.spec for field in columns)} if columns else {}
        if self.instruction:
            specs["question"] = pattern_of([self.instruction.spec, specs["question"]])
        return {role: specs[role] for role in ROLES if role in specs}

    def __str__(self) -> str:
        return ", ".join(f"{role} from {json.dumps(spec, ensure_ascii=False)}" for role, spec in self.specs.items())


def lifted(record: dict[str, Any]) -> dict[str, Any]:
    """The record with its choices at the top, where it has them inside its question, beside a `stem`."""
    question = record.get("question")
    if isinstance(question, dict) and "stem" in question and "choices" in question and "choices" not in record:
        return (
            record | {key: value for key, value in question.items() if key != "stem"} | {"question": question["stem"]}
        )
    return record


def find_roles(names: Iterable[Any], given: Mapping[str, str | None], fixed_question: bool) -> Roles:
    """Assigns the fields `names` to roles. `given` is the source's `fields`, in which None leaves a role empty."""
    # 1. Take the roles that are given. A list of names with commas means one column for each.
    # 2. Give each other role the first of its usual names that is still free.
    # 3. An instruction joins the question, or is the question if there is none.
    fields = {role: Field(spec, role) for role, spec in given.items() if spec is not None}
    names = list(map(str, names))

    def listed(role: str) -> tuple[Field, ...]:
        spec = given.get(role) or ""
        if "," not in spec or "{" in spec or spec in names:
            return ()
        return tuple(Field(part.strip(), role) for part in fields.pop(role).spec.split(","))

    columns = listed("choices")
    state_columns = listed("state")
    used = {root.strip().lower() for field in (*fields.values(), *columns, *state_columns) for root in field.roots}
    free = {name.strip().lower(): name for name in names if name.strip().lower() not in used}
    usual = dict(CHOICES)
    # A classification file's text is the question, unless that is fixed.
    if fixed_question:
        usual["state"] += usual.pop("question") + CLASSIFIED_TEXT
    else:
        usual["state" if "question" in given or free.keys() & usual["question"] else "question"] += CLASSIFIED_TEXT
    if not columns and "choices" not in given and not free.keys() & usual["choices"]:
        columns = tuple(Field(name, "choices") for name in _series_of_columns(free))
    # Where a record lists its own choices, its category is its subject.
    if not columns and "choices" not in given and not free.keys() & usual["choices"]:
        usual["answer"] += ("category",)
    passed_over: dict[str, str] = {}
    for role, candidates in usual.items():
        if role not in given and (found := [free[name] for name in candidates if name in free]):
            fields[role] = Field(found[0], role)
            passed_over |= {role: found[1]} if found[1:] else {}
    taken = {field.spec for field in (*fields.values(), *columns)}
    instruction = None
    if "instruction" in free and not (fixed_question or given):
        taken.add(free["instruction"])
        if "question" in fields:
            instruction = Field(free["instruction"], "question")
        else:
            fields["question"] = Field(free["instruction"], "question")
    unused = tuple(name for name in free.values() if name not in taken)
    return Roles(fields, columns, state_columns, passed_over, unused, instruction)


def _series_of_columns(names: dict[str, str]) -> list[str]:
    """The longest series such as A, B, C or option1, option2."""
    series: dict[str, dict[str, str]] = {}
    for loose, name in names.items():
        if found := _COLUMN.fullmatch(loose):
            series.setdefault(found[1], {})[found[2]] = name
    best: list[str] = []
    for members in series.values():
        for labels in ("abcdefghijklmnopqrstuvwxyz", map(str, range(100)), map(str, range(1, 100))):
            run = []
            for label in labels:
                if label not in members:
                    break
                run.append(members[label])
            best = max(best, run, key=len)
    return best if len(best) > 1 else []
