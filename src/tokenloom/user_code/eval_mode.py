"""Runs a user's torch modules for their output alone."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def evaluating(modules: list[Any]) -> Iterator[None]:
    """Eval mode and no gradients, and afterwards each module's own mode again. Parents come before their children."""
    torch, modes = sys.modules.get("torch"), [module.training for module in modules]
    try:
        for module in modules:
            if module.training:
                module.eval()
        with torch.no_grad() if torch else contextlib.nullcontext():
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train(mode)
