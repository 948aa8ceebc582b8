"""Raw files in, training batches out. Batch N is a pure function of the recipe, the data and N."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenloom.errors import TokenloomError, TokenloomWarning

if TYPE_CHECKING:
    from tokenloom.batch.batch import Batch
    from tokenloom.inspect.exposure import exposure
    from tokenloom.loader import Loader
    from tokenloom.recipe import Recipe
    from tokenloom.sources.stores import prepare
    from tokenloom.sources.texts import texts
    from tokenloom.store.store import Store

__all__ = ["Batch", "Loader", "Recipe", "Store", "TokenloomError", "TokenloomWarning", "exposure", "prepare", "texts"]

# Each is imported when it is first used, so that `import tokenloom` loads nothing heavy.
_HOMES = {
    "Batch": "batch.batch",
    "Loader": "loader",
    "Recipe": "recipe",
    "Store": "store.store",
    "exposure": "inspect.exposure",
    "prepare": "sources.stores",
    "texts": "sources.texts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenloom' has no attribute '{name}'")
    globals()[name] = getattr(importlib.import_module(f"tokenloom.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
