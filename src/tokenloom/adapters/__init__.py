"""Fits a loader to other people's training loops. Each name imports its framework when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.adapters.data_module import DataModule
    from tokenloom.adapters.dataset import BatchDataset
    from tokenloom.adapters.isolation import check_isolation
    from tokenloom.adapters.megatron_data import MegatronData
    from tokenloom.adapters.titan_trainer import with_recipe
    from tokenloom.adapters.trainer import with_loader

__all__ = ["BatchDataset", "DataModule", "MegatronData", "check_isolation", "with_loader", "with_recipe"]

_HOMES = {
    "BatchDataset": "dataset",
    "DataModule": "data_module",
    "MegatronData": "megatron_data",
    "check_isolation": "isolation",
    "with_loader": "trainer",
    "with_recipe": "titan_trainer",
}
# The package that installs each framework.
_PACKAGES = {
    "lightning": "lightning",
    "megatron": "megatron-core",
    "torch": "torch",
    "torchtitan": "torchtitan",
    "transformers": "transformers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    try:
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    except ModuleNotFoundError as error:
        if (package := _PACKAGES.get((error.name or "").split(".")[0])) is None:
            raise
        raise TokenloomError(f"{name} needs {package}. Run: pip install {package}") from None
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
