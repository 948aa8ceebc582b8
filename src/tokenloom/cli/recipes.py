"""Makes a recipe of a command's paths and flags."""

import copy
import os
from pathlib import Path
from typing import Any

import yaml

from tokenloom.cli.remote_stores import stores_at
from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.extends import EXTENDS, Written
from tokenloom.recipe.keys import written_out
from tokenloom.recipe.load import checked, read_file, with_bases
from tokenloom.recipe.paths import is_recipe, sources_at


def make_recipe(paths: list[str], flags: dict[str, Any], fields: list[str], settings: list[str]) -> Recipe:
    """Flags replace the recipe's keys, and `settings` replace both. A source's key goes to every source."""
    recipes = [path for path in paths if is_recipe(path, otherwise=False)]
    if recipes and len(paths) > 1:
        raise TokenloomError(f"{recipes[0]} is a recipe, and comes alone. Give one recipe, or only data files.")
    written = read_file(recipes[0]) if recipes else Written({"sources": _sources(paths)}, Path.cwd(), None)
    edits = [([key], value) for key, value in flags.items()]
    edits += [(["fields", role], spec) for role, spec in (_pair("--field", "text=body", item) for item in fields)]
    for key, text in (_pair("--set", "sources.web.limit=10", item) for item in settings):
        try:
            edits.append((key.split("."), yaml.safe_load(text)))
        except (yaml.YAMLError, ValueError, RecursionError):
            raise TokenloomError(f"--set {key}: {text} is not valid YAML. Put text in quotes.") from None
    written.keys |= {path[0]: value for path, value in edits if path == [EXTENDS]}
    edits = [(path, value) for path, value in edits if path != [EXTENDS]]
    written = with_bases(written)
    keys = written.keys
    if "sources" in keys:
        keys["sources"] = written_out(keys["sources"])
    for path, value in edits:
        if path == ["tokenizer"] and recipes and isinstance(value, str) and value != "bytes" and os.path.exists(value):
            value = os.path.abspath(value)
        if path == ["tokenizer"] and recipes and isinstance(value, str) and ".py:" in value:
            value = os.path.abspath(os.path.expanduser(value))
        for place in _places(keys, path):
            keys = _with_value(keys, place, value)
            written.disown(place)
    # Only what was edited is an override, so that --steps clears the recipe's epochs.
    edited = {"sources" if _is_source_key(path) else path[0] for path, _ in edits}
    if "recipe" in edited:
        raise TokenloomError(f'--set: unknown key "recipe". {nearest("recipe", Recipe.all_fields())}')
    return checked(written, {key: keys[key] for key in edited if key in keys})


def _sources(paths: list[str]) -> dict[str, Any]:
    """The sources that these paths and URLs make."""
    stores: dict[str, Any] = {}
    others = []
    for text in paths:
        urls = stores_at(text)
        for url in urls:
            stores[str(url) if url.name in stores else url.name] = {"store": url.text}
        if not urls:
            others.append(text)
    return sources_at(others, stores)


def _pair(flag: str, example: str, item: str) -> tuple[str, str]:
    name, equals, value = item.partition("=")
    if not (name and equals):
        raise TokenloomError(f'{flag} takes a name and a value, as in {flag} {example} (got "{item}").')
    return name, value


def _is_source_key(path: list[str]) -> bool:
    return path[0] in Source.all_fields() and path[0] not in Recipe.all_fields()


def _places(keys: dict[str, Any], path: list[str]) -> list[list[str]]:
    """The paths in the recipe that an edit of `path` sets. A source's key is set in every source that takes it."""
    sources = keys.get("sources")
    if not isinstance(sources, dict):
        return [] if _is_source_key(path) else [path]
    if _is_source_key(path):
        # Stores and synthetic sources refuse keys that shape a store. Where all are such, that refusal is the answer.
        raw = [name for name, given in sources.items() if not (isinstance(given, dict) and _needs_no_preparing(given))]
        return [
            ["sources", name, *path] for name in (raw if raw and path[0] not in Source.keys_at("rows") else sources)
        ]
    if path[0] == "sources" and len(path) > 2:
        for end in range(len(path) - 1, 1, -1):  # a source's name may have dots
            if (name := ".".join(path[1:end])) in sources:
                return [["sources", name, *path[end:]]]
        raise TokenloomError(f'--set: no source is named "{path[1]}". {nearest(path[1], map(str, sources))}')
    return [path]


def _needs_no_preparing(source: dict[str, Any]) -> bool:
    return "store" in source or "synthetic" in source


def _with_value(keys: Any, path: list[str], value: Any) -> Any:
    """A copy of `keys` with a value set. Not in place, since YAML's aliases let two sources share one map."""
    if not path:
        return copy.deepcopy(value)
    if isinstance(keys, list) and path[0].isdecimal() and (at := int(path[0])) < len(keys):
        return [*keys[:at], _with_value(keys[at], path[1:], value), *keys[at + 1 :]]
    if keys is not None and not isinstance(keys, dict):
        raise TokenloomError(f'Cannot set "{path[0]}" inside {keys!r:.60}, which is not a map. Set the whole value.')
    keys = keys or {}
    return keys | {path[0]: _with_value(keys.get(path[0]), path[1:], value)}
