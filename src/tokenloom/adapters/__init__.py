"""Fits a loader to other people's training loops. Each name imports its framework when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.adapters.data_module import DataModule
    from tokenloom.adapters.dataset import BatchDataset
    from tokenloom.adapters.isolation import check_isolation
    from tokenloom.adapters.trainer import with_loader

__all__ = ["BatchDataset", "DataModule", "check_isolation", "with_loader"]

_HOMES = {
    "BatchDataset": "dataset",
    "DataModule": "data_module",
    "check_isolation": "isolation",
    "with_loader": "trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    try:
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    except ModuleNotFoundError as error:
        if (package := (error.name or "").split(".")[0]) not in ("lightning", "torch", "transformers"):
            raise
        raise TokenloomError(f"{name} needs {package}. Run: pip install {package}") from None
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
