"""Groups of recipe keys. The YAML is flat, and each kind and each selection may bring groups of its own."""

import importlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from tokenloom.errors import nearest

Stage = Literal["input", "encode", "select", "rows", "run"]
"""When a key acts. `encode` decides what a shard holds, `select` which documents a store lists, and `rows` what a
source gives to a batch. `run` is a key of the whole recipe."""


class Keys(BaseModel):
    """A frozen map of keys that refuses unknown ones with advice."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def added_groups(cls) -> "list[type[KeyGroup]]":
        """The groups whose keys it takes besides its own fields."""
        return []

    @classmethod
    def all_fields(cls) -> dict[str, Any]:
        fields = dict(cls.model_fields)
        for group in cls.added_groups():
            fields |= group.model_fields
        return fields

    @classmethod
    def advice(cls, name: str, value: object) -> str | None:
        """What to say about a key that is wrong here, or None if nothing special can be said."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        others = {name: value for name, value in given.items() if name not in cls.model_fields}
        if not others:
            return given
        known = cls.all_fields()
        for name, value in others.items():
            if advice := cls.advice(str(name), value):
                raise ValueError(advice)
            if name not in known:
                raise ValueError(f'unknown key "{name}". {nearest(str(name), known)}')
        checked = dict(given)
        for group in cls.added_groups():
            if own := {name: value for name, value in others.items() if name in group.model_fields}:
                values = group.model_validate(own)
                checked |= {name: getattr(values, name) for name in own}
        return checked

    if not TYPE_CHECKING:  # so that a misspelt attribute is still a type error

        def __getattr__(self, name: str) -> Any:
            """A key of an added group has its default until it is given."""
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name.startswith("_") or name not in (fields := self.all_fields()):
                    raise
                return fields[name].default

    def wrote(self, key: str) -> bool:
        """Whether the user gave this key. For some, writing even the default answers a question."""
        return key in self.model_fields_set and getattr(self, key) is not None

    def given(self) -> dict[str, Any]:
        """The keys whose values are not the default."""
        fields = self.all_fields() if self.model_extra else type(self).model_fields
        found = {}
        for name, value in self:
            default = fields[name].default
            # Records may be arrays, which cannot be compared with None by value.
            if value is not None and (default is None or value != default):
                found[name] = value
        return found

    @classmethod
    def read(cls, keys: "Keys") -> Self:
        """Picks its own keys from a checked source or recipe, and fills in the defaults."""
        values = {name: value for name, value in keys if name in cls.model_fields}
        return cls.model_construct(keys.model_fields_set & values.keys(), **values)


class KeyGroup(Keys):
    """Keys that belong together, and act at one stage."""

    stage: ClassVar[Stage]
    functions: ClassVar[tuple[str, ...]] = ()
    """Those of its keys whose value is a user's function that decides what is stored."""


def _table(package: str, name: str) -> Mapping[str, Any]:
    """Kinds, selections and objectives are built on recipes, so their tables are looked up by name, when needed."""
    return getattr(importlib.import_module(f"tokenloom.{package}.table"), name)


def kind_names() -> list[str]:
    return list(_table("kinds", "KINDS"))


def objective_keys() -> dict[str, type[Keys]]:
    """The settings of each objective."""
    return {name: objective.keys for name, objective in _table("objectives", "OBJECTIVES").items()}


def registered_groups() -> list[type[KeyGroup]]:
    """The groups of all kinds and selections."""
    owners = [*_table("kinds", "KINDS").values(), *_table("select", "SELECTIONS").values()]
    return list(dict.fromkeys(group for owner in owners for group in owner.key_groups))


def key_names(groups: Iterable[type[KeyGroup]], *stages: Stage) -> frozenset[str]:
    """The keys of those groups that act at one of the stages."""
    return frozenset(name for group in groups if group.stage in stages for name in group.model_fields)
