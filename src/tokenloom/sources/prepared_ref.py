"""Ties a recipe that is pickled to the stores that it has open, whatever becomes of their files."""

from dataclasses import dataclass

from tokenloom.recipe import Recipe
from tokenloom.sources.user_functions import without_callables
from tokenloom.store.external_tokens import ExternalTokens
from tokenloom.store.files import StoreFiles


@dataclass(frozen=True)
class PreparedRef:
    """Names a store in the cache. It takes the place of a source's `records`."""

    key: str
    files: list[str]
    outside: list[ExternalTokens] | None


def pinned(recipe: Recipe, folders: dict[str, StoreFiles]) -> Recipe:
    """A recipe that opens the same stores from the same cache, and is small however many records it had."""
    sources = dict(recipe.sources)
    for name, folder in folders.items():
        if sources[name].store is None:
            reference = PreparedRef(folder.path.name, folder.manifest.files, folder.outside)
            sources[name] = without_callables(sources[name]).model_copy(update={"records": reference})
    # A user's tokenizer goes with its key, and without the object if that cannot be pickled.
    own = next((folder.definition for folder in folders.values() if folder.definition), None)
    return recipe.model_copy(update={"sources": sources, "tokenizer": own or recipe.tokenizer})
