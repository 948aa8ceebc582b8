"""Converts a batch's arrays to torch tensors, and moves them to a device."""

import importlib.util
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise TokenloomError('Tensors need torch. Install it, or pass tensors="numpy".') from None
    return torch


class Tensors:
    """A loader's array type and device. By default it gives torch tensors if torch is installed."""

    def __init__(self, kind: str | None, device: Any) -> None:
        if kind not in (None, "torch", "numpy"):
            raise TokenloomError(f'tensors should be "torch" or "numpy" (got {kind!r}).')
        if kind == "numpy" and device is not None:
            raise TokenloomError('A device needs torch tensors. Remove tensors="numpy", or the device.')
        wanted = kind == "torch" or device is not None
        self.kind = kind
        self._torch: Any = None
        self.device: Any = None
        if wanted or (kind is None and importlib.util.find_spec("torch")):
            self._torch = _import_torch()
        if device is not None:
            try:
                # Also settles which GPU a bare "cuda" means, since the prefetching thread has no current one.
                self.device = self._torch.empty(0, device=device).device
            except (RuntimeError, AssertionError, TypeError, ImportError) as error:
                raise TokenloomError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensors, (self.kind, self.device)

    def stage(self, values: dict[str, Any]) -> None:
        """Converts arrays to tensors in place, pinned if they are bound for CUDA. Safe on any thread."""
        torch = self._torch
        if torch is None:
            return
        pin = self.device is not None and self.device.type == "cuda"
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                values[name] = torch.from_numpy(value)
                if pin:
                    with torch.cuda.device(self.device):
                        values[name] = values[name].pin_memory()

    def on_host(self) -> "Tensors":
        """The same type of arrays, without a device."""
        return Tensors(self.kind, None)

    def stage_any(self, values: dict[str, Any]) -> None:
        """As `stage`, for a user's values: tensors too, and arrays of any strides. Arrays of text stay as they are."""
        torch = self._torch
        if torch is None:
            return
        pin = self.device is not None and self.device.type == "cuda"
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                values[name] = torch.from_numpy(np.require(value, requirements=["C", "W"]))
            if pin and torch.is_tensor(values[name]) and values[name].is_cpu and not values[name].is_sparse:
                with torch.cuda.device(self.device):
                    values[name] = values[name].contiguous().pin_memory()

    def hand_over(self, values: Any) -> Any:
        """An array that is made after its batch, in the batch's form and on its device. Anything else as it is."""
        if self._torch is None or not isinstance(values, np.ndarray):
            return values
        tensor = self._torch.from_numpy(values)
        if self.device is None:
            return tensor
        lacks_doubles = self.device.type == "mps" and values.dtype == np.float64
        return (tensor.float() if lacks_doubles else tensor).to(self.device)

    def send(self, values: dict[str, Any]) -> None:
        """Copies to the device on the caller's stream. Only CUDA, from pinned memory, is safe without blocking."""
        for name, value in values.items():
            if self._torch.is_tensor(value):
                values[name] = value.to(self.device, non_blocking=self.device.type == "cuda")


def moved(values: dict[str, Any], device: Any, non_blocking: bool) -> dict[str, Any]:
    """The arrays and tensors among the values, as tensors on a device."""
    torch = _import_torch()
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        raise TokenloomError(f'A batch moves to a device, such as "cuda" (got {device!r}).') from None
    return {
        name: torch.as_tensor(value).to(place, non_blocking=non_blocking)
        for name, value in values.items()
        if isinstance(value, np.ndarray | torch.Tensor)
    }
