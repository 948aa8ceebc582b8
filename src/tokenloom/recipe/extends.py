"""extends: lays a recipe's keys over those of another file, and remembers which file each key came from."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe.input_keys import InputKeys
from tokenloom.recipe.keys import RUN_LENGTHS, Recipe, written_out
from tokenloom.recipe.source import Source
from tokenloom.storage.urls import is_url

EXTENDS = "extends"
Place = tuple[str, ...]
"""Where a key stands: (KEY,), or ("sources", NAME, KEY)."""


@dataclass
class Written:
    """The keys of a recipe before they are checked, with those that it inherits."""

    keys: dict[str, Any]
    base: Path
    file: Path | None
    inherited: dict[Place, Path] = field(default_factory=dict)
    """The file that each inherited key was written in."""

    def disown(self, place: Sequence[str]) -> None:
        """Notes that the value at this place, with all inside it, is no longer the inherited one."""
        self.inherited = {own: file for own, file in self.inherited.items() if own[: len(place)] != tuple(place)}

    def blame(self, error: BaseException | None) -> str:
        """The file that has the key which a check has refused, or all whose keys meet where it was refused."""
        own = str(self.file or "recipe")
        if not self.inherited or not isinstance(error, ValidationError):
            return own
        place = tuple(map(str, error.errors()[0]["loc"]))
        place = place[:3] if place[:1] == ("sources",) else place[:1]
        places = [one for one in _places(self.keys) if one[: len(place)] == place]
        if len(place) in (0, 2):  # the check of a whole map, which first looks at the names of its keys
            model: type[Recipe | Source] = Source if place else Recipe
            keys = self.keys["sources"].get(place[1]) if place else self.keys
            for name, value in keys.items() if isinstance(keys, dict) else ():
                if name not in model.model_fields and (name not in model.all_fields() or model.advice(name, value)):
                    places = [(*place, name)]
                    break
        files = {str(self.inherited.get(one, own)) for one in places} or {own}
        first, *others = sorted(files, key=lambda file: (file != own, file))
        return f"{first}, with {' and '.join(others)}" if others else first


def extended(written: Written, read: Callable[[Path], dict[str, Any]], chain: tuple[Path, ...] = ()) -> Written:
    """The recipe with the keys of all files that it extends. `chain` has the files that extend it."""
    keys = dict(written.keys)
    if (named := keys.pop(EXTENDS, None)) is None:
        return Written(keys, written.base, written.file, written.inherited)
    own = written.file or "recipe"
    if not isinstance(named, str | os.PathLike):
        raise TokenloomError(f"{own}: extends takes the path of one recipe (got {named!r:.80}).")
    if is_url(os.fspath(named)):
        raise TokenloomError(f"{own}: extends is a URL, and recipes are read only from a disk. Save it, and name that.")
    file = Path(_from(written.base, os.fspath(named)))
    if not file.is_file():
        raise TokenloomError(f"{own}: extends: there is no file {file}. Give its path from this recipe's folder.")
    chain = (*chain, written.file) if written.file else chain
    if any(file.samefile(earlier) for earlier in chain):
        circle = " extends ".join(map(str, [*chain, file]))
        raise TokenloomError(f"{own}: extends goes in a circle: {circle}. Remove one of them.")
    under = extended(Written(read(file), file.parent, file), read, chain)
    inherited = dict.fromkeys(_places(_written_out(under.keys)), file) | under.inherited
    merged = Written(_with_full_paths(_written_out(under.keys), file.parent), written.base, written.file, inherited)
    _lay_over(merged, _written_out(keys))
    return merged


def _lay_over(merged: Written, keys: dict[str, Any]) -> None:
    """Puts a recipe's own keys in the place of the inherited ones."""
    sources = merged.keys.get("sources")
    if not (isinstance(sources, dict) and isinstance(keys.get("sources"), dict)):
        _replace(merged, merged.keys, keys, (), RUN_LENGTHS, Recipe)
        return
    _replace(
        merged, merged.keys, {key: value for key, value in keys.items() if key != "sources"}, (), RUN_LENGTHS, Recipe
    )
    for name, source in keys["sources"].items():
        if isinstance(source, dict) and isinstance(sources.setdefault(name, {}), dict):
            _replace(merged, sources[name], source, ("sources", name), tuple(InputKeys.model_fields), Source)
            continue
        merged.disown(("sources", name))
        if source is not None:
            sources[name] = source
        elif sources.pop(name, None) is None:
            raise TokenloomError(
                f"{merged.file or 'recipe'}: sources.{name} is null, and the recipe that it extends has no such "
                f"source to remove. {nearest(str(name), map(str, sources))}"
            )


def _replace(
    merged: Written,
    into: dict[str, Any],
    keys: dict[str, Any],
    place: Place,
    rivals: tuple[str, ...],
    model: type[Recipe | Source],
) -> None:
    """Replaces keys of one map. Only one of the `rivals` may be set, so giving one clears those that are inherited."""
    cleared = rivals if any(keys.get(key) is not None for key in rivals) else ()
    for key, value in (dict.fromkeys(cleared) | keys).items():
        merged.disown((*place, key))
        # A misspelt null stays, to be refused.
        if value is None and (key in into or key in rivals or key in model.all_fields()):
            into.pop(key, None)
        else:
            into[key] = value


def _written_out(keys: dict[str, Any]) -> dict[str, Any]:
    """A copy with each source as a map of its own, since YAML's aliases let two share one."""
    sources = written_out(keys.get("sources"))
    if not isinstance(sources, dict):
        return dict(keys)

    def own(source: Any) -> Any:
        if isinstance(source, Source):
            return {key: getattr(source, key) for key in source.model_fields_set}
        return dict(source) if isinstance(source, Mapping) else source

    return keys | {"sources": {name: own(source) for name, source in sources.items()}}


def _sources(keys: dict[str, Any]) -> dict[str, dict[str, Any]]:
    sources = keys.get("sources")
    return {name: one for name, one in sources.items() if isinstance(one, dict)} if isinstance(sources, dict) else {}


def _places(keys: dict[str, Any]) -> list[Place]:
    found: list[Place] = [(key,) for key in keys if key != "sources" or not isinstance(keys[key], dict)]
    if isinstance(sources := keys.get("sources"), dict):
        for name, source in sources.items():
            found += [("sources", name, key) for key in source] if isinstance(source, dict) else [("sources", name)]
    return found


def _from(folder: Path, value: Any) -> Any:
    """A path, or each of a list, as it reads from anywhere. URLs and other values stay."""
    if isinstance(value, list):
        return [_from(folder, item) for item in value]
    if not isinstance(value, str) or is_url(value):
        return value
    return str(folder / os.path.expanduser(value.removeprefix("file://")))


def _with_full_paths(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Rewrites the keys that are always paths, and whose spelling decides nothing.

    The others may be a model's name or a module, or give files their names and their order. They stay as written, and
    `Recipe.folder_of` says where they start.
    """
    phases = keys.get("phases")
    if isinstance(phases, list):
        keys["phases"] = phases = [dict(phase) if isinstance(phase, dict) else phase for phase in phases]
    for own in (keys, *_sources(keys).values(), *(phases if isinstance(phases, list) else ())):
        for key in ("cache_dir", "store", "exclude"):
            if isinstance(own, dict) and key in own:
                own[key] = _from(folder, own[key])
    return keys
