"""Keeps records in memory out of a recipe that is pickled."""

from dataclasses import dataclass

from tokenloom.recipe import Recipe
from tokenloom.store.store import Folder


@dataclass(frozen=True)
class StandIn:
    """Stands for records in memory in a recipe that is pickled: the store that was made of them."""

    key: str
    files: list[str]


def without_records(recipe: Recipe, folders: dict[str, Folder]) -> Recipe:
    """A recipe that opens the same stores from the same cache, and is small however many records it had."""
    sources = dict(recipe.sources)
    for name, folder in folders.items():
        if sources[name].records is not None:
            stand_in = StandIn(folder.path.name, folder.manifest.files)
            sources[name] = sources[name].model_copy(update={"records": stand_in})
    return recipe.model_copy(update={"sources": sources})
