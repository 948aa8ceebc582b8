"""Runs a user's torch modules for inference."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def evaluating(modules: list[Any]) -> Iterator[None]:
    """Turns on eval mode and turns off gradients, then restores each module's mode. List parents before children."""
    torch = sys.modules.get("torch")
    modes = [module.training for module in modules]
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
