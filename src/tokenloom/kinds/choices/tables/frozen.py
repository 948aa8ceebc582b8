"""Runs a frozen encoder once over a table of texts, and keeps its token states and pooled vectors."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.cache.cache import Allocate
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.hashing import digest
from tokenloom.kinds.choices.keys import Frozen
from tokenloom.kinds.choices.tables.ids import padded
from tokenloom.kinds.choices.tables.old_states import FACT_PREFIX
from tokenloom.user_code.function import UserFunction

OWN_POOLING = "own_pooling"
"""The name of a marker table, which is present if the model returned pooled vectors of its own beside its states."""
_RECIPE_KEY = "encoder.model"
# Where a model that returns a map has its outputs. `pooler_output` is left out, for the reason given in `_caller`.
_STATE_NAMES = ("last_hidden_state", "states", "token_embeddings")
_POOLED_NAMES = ("pooled", "sentence_embedding")


class FrozenEncoder:
    """The recipe's `encoder`: loads the user's model, names its outputs for the cache, and computes them."""

    def __init__(self, keys: Frozen, base: Path, read_logs: Path, progress: Callable[[int], Any]) -> None:
        """`progress` is given the number of texts, and returns something with `advance` and `close`."""
        self.keys = keys
        self._base = base
        self._read_logs = read_logs
        self._progress = progress

    @functools.cached_property
    def _model(self) -> Any:
        model = self.keys.model
        if callable(model):
            return model
        if not isinstance(model, str):
            raise TokenloomError(f"{_RECIPE_KEY} is a Hugging Face name, a model or a function (got {model!r:.80}).")
        try:
            from transformers import AutoModel

            folder = self._base / Path(model).expanduser()
            return AutoModel.from_pretrained(folder if folder.is_dir() else model)
        except ImportError as error:
            raise TokenloomError(f'encoder: "{model}" needs transformers and torch. Install them. {error}') from error
        except (OSError, ValueError) as error:
            raise TokenloomError(f'encoder: "{model}" cannot be loaded: {str(error).splitlines()[0]}') from None

    @functools.cached_property
    def _function(self) -> UserFunction:
        return UserFunction(self._model, _RECIPE_KEY, self._base, self._read_logs)

    @functools.cached_property
    def _model_keys(self) -> tuple[str, str]:
        """The model's cache key and its behaviour key. They are kept when the model is released."""
        return self._function.key, self._function.behaviour_key

    def release(self) -> None:
        """Frees a model that was loaded by name. Batches need only its tables."""
        vars(self).pop("_model", None)
        vars(self).pop("_function", None)

    @property
    def key(self) -> list[object]:
        """All that decides a table, besides the texts and their ids."""
        cache_key, _ = self._model_keys
        return [cache_key, self.keys.pooling, self.keys.pooled_only, self.keys.takes]

    @property
    def state_fact(self) -> str:
        """What a saved state records of the encoder. An edit elsewhere in the training script leaves it as it is."""
        _, behaviour_key = self._model_keys
        keys = self.keys
        return FACT_PREFIX + digest(behaviour_key, keys.pooling, keys.pooled_only, keys.takes, sorted(keys.of))[:16]

    @property
    def may_pool_itself(self) -> bool:
        """Whether pooled vectors that the model returns are used in place of `pooling`."""
        return not self.keys.wrote("pooling") and not isinstance(self.keys.model, str)

    def build(self, ids: Array, edges: Ints, texts: list[str], vocab_size: int, allocate: Allocate) -> dict[str, Array]:
        """Encodes a table of texts. `states` has a row for each of `ids`, and `pooled` one for each entry.

        Entry k has the tokens `ids[edges[k]:edges[k + 1]]` and the text `texts[k - 1]`. Entry 0 is padding.
        """

        def zeros(rows: int, width: int, dtype: type[np.floating[Any]]) -> Array:
            table = allocate(rows * width * np.dtype(dtype).itemsize // 8 + 1).view(dtype)[: rows * width]
            table[:] = 0
            return table.reshape(rows, width)

        # 1. Sort the entries by length, so that each call has little padding.
        # 2. Call the model on each batch. The first result gives the width of the tables.
        # 3. Scatter the outputs to their entries' rows.
        lengths = np.diff(edges)
        order = np.argsort(-lengths, kind="stable")
        order = order[order > 0] if self.keys.takes == "text" else order[lengths[order] > 0]
        if not len(order):
            raise TokenloomError("encoder: all of these texts are empty. Set encoder.of to leave them out.")
        function = self._function
        call = self._caller(function.torch_modules, int(ids.max(initial=0)), int(lengths.max()), vocab_size)
        tables: dict[str, Array] = {}
        with function.keeping_key(), contextlib.closing(self._progress(len(order))) as progress:
            for start in range(0, len(order), self.keys.batch_size):
                entries = order[start : start + self.keys.batch_size]
                inputs, mask = padded(ids, edges[entries], lengths[entries], int(lengths[entries].max()))
                with function.running():
                    result = call(inputs, mask, [texts[entry - 1] for entry in entries.tolist()])
                outputs = self._outputs(result, mask)
                if outputs.pop(OWN_POOLING, None) is not None:
                    tables[OWN_POOLING] = np.ones(1, np.int64)
                for name, output in outputs.items():
                    if name not in tables:
                        rows, dtype = (len(ids), np.float16) if name == "states" else (len(lengths), np.float32)
                        tables[name] = zeros(rows, output.shape[-1], dtype)
                    if output.shape[-1] != tables[name].shape[1]:
                        widths = f"{tables[name].shape[1]} and {output.shape[-1]}"
                        raise TokenloomError(f"encoder: its outputs are {widths} wide. Make them equal.")
                tables["pooled"][entries] = outputs["pooled"]
                if "states" in outputs:
                    places = (edges[entries, None] + np.arange(mask.shape[1]))[mask]
                    tables["states"][places] = outputs["states"][mask]
                progress.advance(len(entries))
        return tables

    def _caller(
        self, modules: list[Any], largest_id: int, longest: int, vocab_size: int
    ) -> Callable[[Array, Array, list[str]], Any]:
        """A function from ids, mask and texts to the model's result, in the calling convention that the model has."""
        model = self._model
        device = self.keys.device
        is_transformers = hasattr(type(model), "base_model") and hasattr(model, "config")
        if self.keys.takes == "text":
            if is_transformers:
                raise TokenloomError("encoder: a transformers model takes ids. Remove takes: text.")
            return lambda ids, mask, texts: model(texts)
        if not importlib.util.find_spec("torch"):
            return lambda ids, mask, texts: model(ids.astype(np.int64), mask.astype(np.int64))
        import torch

        if device and isinstance(self.keys.model, str):
            try:
                model.to(device)
            except (RuntimeError, AssertionError) as error:
                raise TokenloomError(f'encoder.device "{device}" cannot be used: {error!s:.200}') from None
        device = next((weight.device for module in modules for weight in module.parameters()), device)
        if is_transformers:
            _check_fit(model.config, largest_id, longest, vocab_size)
            model = model.get_encoder() if model.config.is_encoder_decoder else model.base_model

        def call(ids: Array, mask: Array, texts: list[str]) -> Any:
            inputs, attended = (torch.from_numpy(array.astype(np.int64)).to(device) for array in (ids, mask))
            if is_transformers:  # its pooler is a head for another task, and is often untrained
                return model(input_ids=inputs, attention_mask=attended)[0]
            return model(inputs, attended)

        return call

    def _outputs(self, result: Any, mask: Array) -> dict[str, Array]:
        """`pooled`, and `states` if they are kept. The model's own pooled vectors stand unless `pooling` is written."""
        pooled = None
        if isinstance(result, Mapping):
            pooled = next((result[key] for key in _POOLED_NAMES if result.get(key) is not None), None)
            result = next((result[key] for key in _STATE_NAMES if result.get(key) is not None), pooled)
        elif isinstance(result, tuple) and result:
            pooled = next((part for part in result if getattr(part, "ndim", 0) == 2 and _is_float(part)), None)
            result = next((part for part in result if getattr(part, "ndim", 0) == 3), result[0])
        output = self._checked(result, mask)
        if output.ndim == 2:
            return {"pooled": output}
        found = {} if self.keys.pooled_only else {"states": output}
        if pooled is not None and self.may_pool_itself:
            return found | dict.fromkeys(("pooled", OWN_POOLING), self._checked(pooled, mask))
        if self.keys.pooling == "cls":
            return found | {"pooled": output[:, 0]}
        return found | {"pooled": output.sum(1) / mask.sum(1, keepdims=True)}

    def _checked(self, output: Any, mask: Array) -> Array:
        """One vector for each text, or for each token with zeros under the padding."""
        try:
            found = np.asarray(output.detach().float().cpu() if hasattr(output, "detach") else output, np.float32)
        except (TypeError, ValueError):
            raise TokenloomError("encoder: its output is no array of numbers. Return one.") from None
        by_token = self.keys.takes == "ids"
        if found.shape[:-1] != mask.shape[:1] and not (by_token and found.shape[:-1] == mask.shape):
            expected = f"({len(mask)}, width)"
            if by_token:
                expected += f" or ({len(mask)}, {mask.shape[1]}, width)"
            raise TokenloomError(f"encoder: its output has the shape {found.shape}, and should have {expected}.")
        if found.ndim == 3:
            found = np.where(mask[..., None], found, 0)
        if not np.isfinite(found).all():
            raise TokenloomError("encoder: its output has NaN or infinity. Mend the model, or run it in float32.")
        if found.ndim == 3 and not self.keys.pooled_only and np.abs(found).max() > np.finfo(np.float16).max:
            raise TokenloomError("encoder: its token states overflow fp16. Scale them, or set pooled_only: true.")
        return found


def _is_float(array: Any) -> bool:
    """Tells pooled vectors from a mask, which also has two dimensions."""
    return "float" in str(array.dtype)


def _check_fit(config: Any, largest_id: int, longest: int, vocab_size: int) -> None:
    """Checks that a transformers model knows the tokenizer's ids, and has positions for the longest text."""
    size = getattr(config, "vocab_size", None)
    positions = getattr(config, "max_position_embeddings", None)
    if size and (largest_id >= size or vocab_size < size // 2):
        message = f"encoder: the model knows {size:,} ids, and the tokenizer {vocab_size:,}. Use the model's tokenizer."
        if largest_id >= size:
            raise TokenloomError(message)
        warnings.warn(message, TokenloomWarning, stacklevel=2)
    if positions and 0 < positions < longest:
        raise TokenloomError(f"encoder: the model takes {positions} tokens, and a text has {longest}. Set max_length.")
