"""Loads the functions that a source's keys name, when its store is looked up or built."""

import contextlib
from collections.abc import Iterator

from tokenloom.cache.cache import Cache
from tokenloom.recipe import Recipe, Source
from tokenloom.user_code.function import UserFunction


def with_user_functions(recipe: Recipe, name: str, cache: Cache) -> Recipe:
    """The recipe, with each function of this source as a UserFunction."""
    source = recipe.sources[name]
    given = source.given()
    keys = [key for group in Source.added_groups() for key in group.functions if key in given]
    if not keys:
        return recipe
    functions = {key: UserFunction(given[key], key, recipe.base, cache.root / "reads") for key in keys}
    return recipe.model_copy(update={"sources": recipe.sources | {name: source.model_copy(update=functions)}})


@contextlib.contextmanager
def keeping_keys(source: Source) -> Iterator[None]:
    """What the source's functions do to themselves inside the block gives them no new cache key."""
    with contextlib.ExitStack() as stack:
        for value in source.given().values():
            if isinstance(value, UserFunction):
                stack.enter_context(value.keeping_key())
        yield
