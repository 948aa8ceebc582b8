"""Runs a frozen encoder once over a table of texts, and keeps its token states and pooled vectors."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.encode.fingerprint import fingerprint
from tokenloom.errors import TokenloomError
from tokenloom.recipe.keys import Frozen
from tokenloom.tables.ids import padded


class FrozenEncoder:
    def __init__(self, keys: Frozen, base: Path) -> None:
        self.keys, self._base = keys, base

    @functools.cached_property
    def _model(self) -> Any:
        model = self.keys.model
        if callable(model):
            return model
        if not isinstance(model, str):
            raise TokenloomError(f"encoder.model is a Hugging Face name, a model or a function (got {model!r:.80}).")
        try:
            from transformers import AutoModel

            folder = self._base / Path(model).expanduser()
            loaded = AutoModel.from_pretrained(folder if folder.is_dir() else model)
        except ImportError:
            raise TokenloomError(f'encoder: "{model}" needs transformers and torch. Install them.') from None
        except (OSError, ValueError) as error:
            raise TokenloomError(f'encoder: "{model}" cannot be loaded: {str(error).splitlines()[0]}') from None
        if loaded.config.is_encoder_decoder:
            loaded = loaded.get_encoder()
        return loaded.to(self.keys.device or "cpu")

    @functools.cached_property
    def key(self) -> list[object]:
        """All that decides a table, besides the texts and their ids."""
        keys = self.keys
        return [fingerprint(self._model, "encoder.model"), keys.pooling, keys.pooled_only, keys.takes]

    def build(self, ids: Array, edges: Ints, texts: list[str], allocate: Callable[[int], Array]) -> dict[str, Array]:
        """`states` has a row for each of `ids`, and `pooled` one for each entry."""

        def zeros(rows: int, width: int, dtype: type[np.floating[Any]]) -> Array:
            table = allocate(rows * width * np.dtype(dtype).itemsize // 8 + 1).view(dtype)[: rows * width]
            table[:] = 0
            return table.reshape(rows, width)

        lengths, tables = np.diff(edges), dict[str, Array]()
        order = np.argsort(-lengths, kind="stable")  # so that each call has little padding
        order = order[order > 0] if self.keys.takes == "text" else order[lengths[order] > 0]
        with self._evaluating():
            for start in range(0, len(order), self.keys.batch_size):
                entries = order[start : start + self.keys.batch_size]
                inputs, mask = padded(ids, edges[entries], lengths[entries], int(lengths[entries].max()))
                output = self._call(inputs, mask, [texts[entry - 1] for entry in entries.tolist()])
                if not tables:
                    tables["pooled"] = zeros(len(lengths), output.shape[-1], np.float32)
                    if not self.keys.pooled_only:
                        tables["states"] = zeros(len(ids), output.shape[-1], np.float16)
                if output.ndim == 3:
                    output = np.where(mask[..., None], output, 0)
                if not (np.abs(output) <= np.finfo(np.float32 if self.keys.pooled_only else np.float16).max).all():
                    raise TokenloomError("encoder: its output has NaN, or overflows fp16. Try pooled_only: true.")
                if not self.keys.pooled_only:
                    tables["states"][(edges[entries, None] + np.arange(mask.shape[1]))[mask]] = output[mask]
                if output.ndim == 3:
                    output = output[:, 0] if self.keys.pooling == "cls" else output.sum(1) / lengths[entries, None]
                tables["pooled"][entries] = output
        if not tables:
            raise TokenloomError("encoder: all of these texts are empty. Set encoder.of to leave them out.")
        return tables

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Eval mode and no gradients, and afterwards each module's own mode again."""
        owner = getattr(self._model, "__self__", self._model)
        torch = sys.modules.get("torch")
        modules = list(owner.modules()) if torch and isinstance(owner, torch.nn.Module) else []
        modes = [module.training for module in modules]
        try:
            for module in modules:
                module.training = False
            with torch.no_grad() if torch else contextlib.nullcontext():
                yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    def _call(self, ids: Array, mask: Array, texts: list[str]) -> Array:
        model = self._model
        arguments: list[Any] = [ids.astype(np.int64), mask.astype(np.int64)]
        if self.keys.takes == "text":
            output = model(texts)
        else:
            if importlib.util.find_spec("torch"):
                import torch

                weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
                device = self.keys.device if weight is None else weight.device
                arguments = [torch.from_numpy(argument).to(device) for argument in arguments]
            hugging = hasattr(model, "config") and hasattr(model, "base_model")
            output = (
                model.base_model(input_ids=arguments[0], attention_mask=arguments[1]) if hugging else model(*arguments)
            )
        if isinstance(output, Mapping | tuple):
            output = output.get("last_hidden_state") if isinstance(output, Mapping) else output[0]
        output = np.asarray(output.detach().float().cpu() if hasattr(output, "detach") else output, np.float32)
        pooled = output.ndim == 2 and len(output) == len(ids)
        if pooled and not self.keys.pooled_only:
            raise TokenloomError("encoder: it returns one vector for each text, and no states. Set pooled_only: true.")
        if not pooled and (output.ndim != 3 or output.shape[:2] != ids.shape or self.keys.takes == "text"):
            expected = f"({len(ids)}, width)" + f" or ({len(ids)}, {ids.shape[1]}, width)" * (self.keys.takes == "ids")
            raise TokenloomError(f"encoder: its output has the shape {output.shape}, and should have {expected}.")
        return output
