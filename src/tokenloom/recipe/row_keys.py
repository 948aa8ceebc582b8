"""The keys of a source that act on a finished store, when batches are made."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenloom.errors import nearest
from tokenloom.recipe.key_groups import KeyGroup, Keys, Stage, objective_keys
from tokenloom.recipe.values import Count, Share, ShareOrAuto, Whole, name_of_value, no_flag


class Crop(Keys):
    """Drops the start of some rows at random."""

    probability: Share
    min_remaining: Count = 8


MOST_REPEATS = 1000
Times = Annotated[float, BeforeValidator(no_flag), Field(ge=0, le=MOST_REPEATS)]


def _named_by_text(given: Any) -> Any:
    """A column's values may be numbers or flags, which are read again from their text."""
    return {name_of_value(value): item for value, item in given.items()} if isinstance(given, dict) else given


class RepeatBy(Keys):
    """How often each document is repeated, by its value in a column. Without `times`, the value says."""

    by: str
    times: Annotated[dict[str, Times], BeforeValidator(_named_by_text)] | None = None


def _checked_objective(given: Any) -> Any:
    """An objective as a map with its `name`."""
    if given is None:
        return None
    table = objective_keys()
    settings = dict(given) if isinstance(given, dict) else {"name": given}
    if not isinstance(name := settings.pop("name", None), str):
        raise ValueError(f"needs a name, or a map with name and settings. The names are: {', '.join(table)}")
    if name not in table:
        raise ValueError(f'there is no objective "{name}". {nearest(name, table)}')
    return {"name": name} | table[name].model_validate(settings).model_dump(exclude_unset=True)


class RowKeys(KeyGroup):
    """What a source gives to batches. None changes its store, except that `overflow: turns` adds a column."""

    stage: ClassVar[Stage] = "rows"

    held_out_copies: Literal["remove", "keep"] = "remove"
    select: dict[str, Any] | None = None
    repeat: Times | RepeatBy | None = None
    group_by: str | None = None
    layout: Literal["concat", "pack", "windows", "random"] | None = None
    objective: Annotated[dict[str, Any] | None, BeforeValidator(_checked_objective)] = None
    isolate: bool | None = None
    crop: Crop | None = None
    overflow: Literal["split", "truncate", "turns", "drop", "error"] | None = None
    weigh: Literal["targets", "documents"] = "targets"
    share: ShareOrAuto | Annotated[dict[str, ShareOrAuto], BeforeValidator(_named_by_text)] | None = None
    from_step: Whole | None = None
