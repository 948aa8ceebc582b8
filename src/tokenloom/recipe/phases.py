"""The keys that divide a run in time: its phases, and the steps that it skips."""

import itertools
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from tokenloom.recipe.exclude_keys import Excluded
from tokenloom.recipe.key_groups import Keys
from tokenloom.recipe.values import Count, SeqLen, ShareOrAuto, Whole

_STEPS: TypeAdapter[int] = TypeAdapter(Whole, config={"defer_build": True})
MOST_SKIPPED_STEPS = 1 << 20
_A_RANGE = "a range is its first and its last step, such as 100-199"
PERCENTAGE = r"[0-9]{1,3}(\.[0-9]{1,18})? ?%"
STEP_RANGE = r"\s*([0-9]{1,18})\s*[-\u2013]\s*([0-9]{1,18})\s*"
STARTS = ("from_step", "from_tokens", "from_part")
"""The ways in which a phase may say when it starts."""


def part_of(percentage: str) -> Fraction:
    return Fraction(percentage.removesuffix("%").strip()) / 100


def _percentage(value: object) -> object:
    if not isinstance(value, str) or not re.fullmatch(PERCENTAGE, value) or part_of(value) > 1:
        raise ValueError(f"needs a part of the run from 0% to 100% (got {value!r:.40})")
    return value


def _start_as_part(value: object) -> object:
    if isinstance(value, int | float) or (isinstance(value, str) and "%" not in value):
        raise ValueError(f"needs a part of the run, such as 80% (got {value!r:.40}). Or use from_step or from_tokens")
    return value if value is None else _percentage(value)


def _ramp(value: object) -> object:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"needs a number of steps, or a part of the run such as 10% (got {value!r})")
    return _percentage(value) if isinstance(value, str) and "%" in value else _STEPS.validate_python(value)


class Phase(Keys):
    """A change of shares, batch size, length or excluded documents, from one step on."""

    from_step: Whole | None = None
    from_tokens: Whole | None = None
    from_part: Annotated[str | None, BeforeValidator(_start_as_part), Field(alias="from")] = None
    shares: dict[str, ShareOrAuto] = {}  # noqa: RUF012 (pydantic copies it)
    batch_size: Count | None = None
    ramp: Annotated[int | str, BeforeValidator(_ramp)] = 0
    batch_multiple: Count = 1
    seq_len: SeqLen | None = None
    restart: bool = False
    exclude: Excluded = None

    @classmethod
    def all_fields(cls) -> dict[str, Any]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @property
    def step(self) -> int:
        """Its first step, in a recipe that order/timetable.py has put in steps."""
        assert self.from_step is not None
        return self.from_step

    @property
    def shapes_order(self) -> bool:
        """Whether it is a stage of the order. One that only excludes is not, so that it moves no row."""
        return self.exclude is None or bool(self.given().keys() - {*STARTS, "exclude"})

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if sum(getattr(self, key) is not None for key in STARTS) != 1:
            raise ValueError("a phase needs exactly one of from_step, from and from_tokens, to say when it starts")
        if self.batch_multiple > 1 and not (self.ramp and self.batch_size):
            raise ValueError("batch_multiple rounds the sizes along a ramp, so it needs ramp and batch_size")
        return self


def check_rising(phases: Sequence[Phase]) -> None:
    """Phases that say in the same way when they start must be listed in order."""
    for key in STARTS:
        starts = [start for phase in phases if (start := getattr(phase, key)) is not None]
        for before, start in itertools.pairwise(starts):
            if part_of(start) <= part_of(before) if key == "from_part" else start <= before:
                remedy = "Make the two one phase" if start == before else "List the phases in order"
                raise ValueError(
                    f"phases: {key.removesuffix('_part')} must rise, but {start} follows {before}. {remedy}"
                )


def _with_ranges(given: object) -> object:
    """Lists each step of a range: "100-199" and [100, 199] include both ends, and Python's range is as ever."""
    if isinstance(given, str | range):
        given = [given]
    if not isinstance(given, list | tuple | set | frozenset):
        return given
    steps: list[object] = []
    for item in given:
        if isinstance(item, str) and (ends := re.fullmatch(STEP_RANGE, item)):
            item = [int(end) for end in ends.groups()]
        if isinstance(item, str) and (":" in item or ".." in item):
            raise ValueError(f"{_A_RANGE} (got {item!r:.40})")
        if isinstance(item, list | tuple):
            if [type(end) for end in item] != [int, int] or item[0] > item[1]:
                raise ValueError(f"{_A_RANGE} (got {item!r:.40})")
            item = range(item[0], item[1] + 1)
        some = item if isinstance(item, range) else [item]
        if len(steps) + len(some) > MOST_SKIPPED_STEPS:
            raise ValueError(f"at most {MOST_SKIPPED_STEPS:,} steps are skipped. To leave out more data, use exclude")
        steps += some
    return steps


SkippedSteps = Annotated[frozenset[Whole], BeforeValidator(_with_ranges)]
