"""A checked source: its groups of keys, and how they fit together. docs/reference/recipe.md describes each."""

from typing import Any, Self

from pydantic import ConfigDict, model_validator

from tokenloom.recipe.input_keys import InputKeys, Tokens
from tokenloom.recipe.key_groups import KeyGroup, Stage, key_names, registered_groups
from tokenloom.recipe.other_tools import our_name
from tokenloom.recipe.record_keys import FileKeys, RecordKeys
from tokenloom.recipe.row_keys import RowKeys
from tokenloom.recipe.run_keys import RunKeys
from tokenloom.recipe.selection_keys import SelectionKeys

_GROUPS = (InputKeys, FileKeys, RecordKeys, SelectionKeys, RowKeys)


class Source(RowKeys, SelectionKeys, RecordKeys, FileKeys, InputKeys):
    """One source of a recipe. It also holds the keys of kinds and selections, which their groups `read`."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def added_groups(cls) -> list[type[KeyGroup]]:
        return [group for group in registered_groups() if group.stage != "run"]

    @classmethod
    def keys_at(cls, *stages: Stage) -> frozenset[str]:
        """The names of all keys that act at these stages."""
        return key_names([*_GROUPS, *cls.added_groups()], *stages)

    def given_at(self, *stages: Stage) -> dict[str, Any]:
        """Its keys that act at these stages, and are not the default."""
        names = self.keys_at(*stages) if self.model_extra else key_names(_GROUPS, *stages)
        given = self.given()
        if self.near:
            # It acts on the finished store. Only before a cap do exact copies go earlier, so that none fills the cap.
            del given["dedupe"]
            if self.sample or self.max_validation:
                given["dedupe"] = True
        return {name: value for name, value in given.items() if name in names}

    @classmethod
    def advice(cls, name: str, value: object) -> str | None:
        if name in cls.all_fields():
            # Where another tool has a key of the same name, it takes a number, and ours a map.
            return our_name(name, at_top=False) if isinstance(value, int) else None
        if name in RunKeys.all_fields() or name == "sources":
            return f'"{name}" is a key of the whole recipe. Move it to the top'
        if name in Tokens.model_fields:
            return f'"{name}" is a key of token files. Move it under tokens: {{files: ...}}'
        return our_name(name, at_top=False)

    @model_validator(mode="before")
    @classmethod
    def _is_a_map(cls, given: Any) -> Any:
        if isinstance(given, list | None):
            raise ValueError("a source is a path or a map of keys. Write {files: PATH}, or {records: LIST}")
        return given

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        inputs = list(self.given_at("input"))
        if len(inputs) != 1:
            possible = ", ".join(InputKeys.model_fields)
            raise ValueError(f"needs exactly one of {possible} (found: {', '.join(inputs) or 'none'})")
        for name in sorted(self.given_at("encode", "select")):
            if self.store is not None:
                raise ValueError(f'"{name}" was settled when the store was made. Set it in the recipe that makes it')
            if self.records is not None and name in FileKeys.model_fields:
                raise ValueError(f'"{name}" says how files are read, and has no effect on records. Remove it')
            if self.tokens is not None and name != "bos" and (name == "limit" or name not in self.given_at("select")):
                raise ValueError(f'"{name}" has no effect on token files, which are read as they are. Remove it')
            if self.synthetic is not None:
                raise ValueError(f'"{name}" has no effect on synthetic tokens. Remove it')
        if self.synthetic is not None and self.near:
            raise ValueError('"dedupe" has no effect on synthetic tokens. Remove it')
        on_documents = ("select", "repeat", "group_by", "dedupe_against", "decontaminate", "exclude")
        for name in on_documents if self.synthetic is not None else ():
            if self.wrote(name):
                raise ValueError(f'"{name}" has no effect on synthetic tokens. Remove it')
        if self.tokens is not None and self.holdout_keys.by is not None:
            raise ValueError("holdout: token files have no field to hold out by. Remove by")
        if isinstance(self.share, dict) and self.group_by is None:
            raise ValueError("share: a map gives shares to groups, and there are none. Set group_by, or one number")
        return self
