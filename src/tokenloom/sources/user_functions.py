"""Loads the functions that a source's keys name, when its store is looked up or built."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError
from tokenloom.recipe import Recipe, Source
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.recipe.record_keys import RecordKeys
from tokenloom.user_code.chain import Chain
from tokenloom.user_code.function import UserFunction


class _NotPickled:
    """Takes the place of a callable in a pickled loader."""


def _functions_of(source: Source) -> dict[str, Any]:
    given = source.given()
    groups: list[type[KeyGroup]] = [RecordKeys, *Source.added_groups()]
    return {key: given[key] for group in groups for key in group.functions if key in given}


def require_trusted(recipe: Recipe, key: str) -> None:
    """Raises unless the recipe may run the code that this key names."""
    if recipe.file and recipe.file.suffix.lower() in (".json", ".txt"):
        raise TokenloomError(
            f"{recipe.file}: its {key} would run code, and a file with this ending could be mistaken for data. "
            "If it is your recipe, rename it to end in .yaml."
        )


def with_user_functions(recipe: Recipe, name: str, cache: Cache) -> Recipe:
    """The recipe, with each function of this source as a UserFunction, and its `map` as a Chain of them."""
    source = recipe.sources[name]
    if not (specs := _functions_of(source)):
        return recipe
    functions: dict[str, UserFunction | Chain] = {}
    for key, spec in specs.items():
        if isinstance(spec, _NotPickled):
            raise TokenloomError(
                f'Source "{name}" is not in this cache, and a pickled loader does not carry its {key}. '
                f"Make the loader from its recipe here, or give {key} as file.py:function."
            )
        require_trusted(recipe, key)
        items = spec if isinstance(spec, list) else [spec]
        loaded = tuple(UserFunction(item, key, recipe.folder_of(key, name), cache.root / "reads") for item in items)
        functions[key] = Chain(loaded) if key in RecordKeys.functions else loaded[0]
    return recipe.model_copy(update={"sources": recipe.sources | {name: source.model_copy(update=functions)}})


def without_callables(source: Source) -> Source:
    """For a pickle that names the source's store. Functions that are given by name stay, so it can be made again."""
    gone = {key: _NotPickled() for key, spec in _functions_of(source).items() if not _is_plain(spec)}
    return source.model_copy(update=gone)


def _is_plain(spec: Any) -> bool:
    if isinstance(spec, Mapping | list | tuple) and not callable(spec):
        return all(map(_is_plain, spec.values() if isinstance(spec, Mapping) else spec))
    return isinstance(spec, str | int | float | None)


@contextlib.contextmanager
def keeping_keys(source: Source) -> Iterator[None]:
    """What the source's functions do to themselves inside the block gives them no new cache key."""
    with contextlib.ExitStack() as stack:
        for value in source.given().values():
            if isinstance(value, UserFunction | Chain):
                stack.enter_context(value.keeping_key())
        yield
