"""Turns a path, a dict or a Recipe, plus overrides, into a checked Recipe."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.recipe.extends import EXTENDS, Written, extended
from tokenloom.recipe.keys import RUN_LENGTHS, Recipe
from tokenloom.recipe.paths import is_recipe, sources_at
from tokenloom.recipe.source import Source
from tokenloom.storage.locate import locate

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Recipe
_LARGEST_FILE = 16 << 20
_TEXT, _FLAG, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "merge"))


def load_recipe(recipe: RecipeLike, **overrides: Any) -> Recipe:
    """Paths in a file are relative to that file. Overriding one of the keys for the run's length clears the others.

    The path of data is a recipe of that one source, whose keys may then be among the overrides.
    """
    if isinstance(recipe, Recipe):
        keys = {key: getattr(recipe, key) for key in recipe.model_fields_set if recipe.wrote(key)}
        written = Written(keys, recipe.base, recipe.file, dict(recipe.inherited))
        if EXTENDS in overrides:
            raise TokenloomError("A Recipe is complete, and extends no other. Give extends in a file or a dict.")
    elif isinstance(recipe, Mapping):
        written = Written({str(key): value for key, value in recipe.items()}, Path.cwd(), None)
    elif isinstance(recipe, str | os.PathLike) and not is_recipe(os.fspath(recipe), otherwise=True):
        own = {key: overrides.pop(key) for key in list(overrides) if key in Source.all_fields()}
        keys = {"sources": {name: source | own for name, source in sources_at([os.fspath(recipe)]).items()}}
        written = Written(keys, Path.cwd(), None)
    elif isinstance(recipe, str | os.PathLike):
        written = read_file(recipe)
    else:
        raise TokenloomError(f"A recipe is a path, a dict or a Recipe (got {type(recipe).__name__}).")
    if EXTENDS in overrides:
        written.keys[EXTENDS] = overrides.pop(EXTENDS)
    written = with_bases(written)
    for key in overrides:
        written.disown([key])
    return checked(written, overrides)


def read_file(path: str | os.PathLike[str]) -> Written:
    """The keys of one file, as yet without those that it inherits."""
    file = Path(os.path.expanduser(path))
    return Written(read_keys(file), file.absolute().parent, file)


def with_bases(written: Written) -> Written:
    return extended(written, read_keys)


def checked(written: Written, overrides: Mapping[str, Any]) -> Recipe:
    """The Recipe of keys that extend nothing more. The caller has disowned what `overrides` replace."""
    keys = dict(written.keys)
    if any(overrides.get(key) is not None for key in RUN_LENGTHS):
        keys = {key: value for key, value in keys.items() if key not in RUN_LENGTHS}
    keys |= overrides
    if isinstance(overrides.get("cache_dir"), str | os.PathLike):
        keys["cache_dir"] = locate(overrides["cache_dir"], Path.cwd()).text
    try:
        result = Recipe(**{str(name): value for name, value in keys.items()})
    except TokenloomError as error:
        raise TokenloomError(f"{replace(written, keys=keys).blame(error.__context__)}: {error}") from None
    return result.read_from(written.base, written.file, written.inherited)


def read_keys(file: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """YAML's safe loader, with every key as text and no key twice."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            for name, value in node.value:
                if isinstance(name, yaml.ScalarNode) and name.tag != _MERGE:
                    name.tag = _TEXT  # a source may be called 2024, and a field no
                    if name.value in ("where", "select"):
                        keep_words(value)
                    if name.value == "skip_steps":
                        keep_colons(value)
            return super().construct_mapping(node, deep)

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            # YAML would keep the last of two equal keys, and a source would vanish.
            node = super().compose_mapping_node(anchor)
            seen = set()
            for name, _ in node.value:
                if isinstance(name, yaml.ScalarNode):
                    if name.value in seen:
                        line = name.start_mark.line + 1
                        raise TokenloomError(f'{file}:{line}: "{name.value}" is given twice. Keep one.')
                    seen.add(name.value)
            return node

    def keep_words(node: yaml.Node) -> None:
        """In `language: [en, no]`, YAML would read Norwegian as false."""
        if isinstance(node, yaml.CollectionNode):
            for item in node.value:
                keep_words(item[1] if isinstance(item, tuple) else item)
        elif node.tag == _FLAG and node.value.lower() not in ("true", "false"):
            node.tag = _TEXT

    def keep_colons(node: yaml.Node) -> None:
        """YAML would read the slice 10:20 as a number in base 60."""
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if isinstance(item, yaml.ScalarNode) and ":" in item.value:
                item.tag = _TEXT

    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise TokenloomError(
                f"{file}: this is data, not a recipe. Name it in one, under sources: {{NAME: {{files: PATH}}}}."
            )
        keys = yaml.load(file.read_bytes(), Loader)
    except OSError as error:
        raise TokenloomError(f"{file}: cannot read the recipe ({error.strerror}). Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise TokenloomError(f"{file}{line}: not valid YAML ({error.problem}). Mend that line.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise TokenloomError(f"{file}: not valid YAML ({str(error).splitlines()[0]}).") from None
    if not isinstance(keys, dict):
        raise TokenloomError(f"{file}: a recipe is a map with keys such as tokenizer and sources.")
    return keys
