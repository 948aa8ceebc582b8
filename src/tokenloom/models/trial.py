"""Runs a model on a few made-up tokens, to see how it reads a format. The model is left as it was."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.formats import Labels, Presentation
from tokenloom.models.outputs import MOVED, as_numpy, change
from tokenloom.models.structure import Model
from tokenloom.user_code.eval_mode import evaluating

# Two calls of a trial do the same sums in another order, so a model that does not leak comes far below this.
_LEAK = 1e-4
_LONGEST = 6
_TARGETS = ("targets", "labels", "shift_labels")


class Failed(Exception):
    """The model raised, or gave nothing that can be judged."""


class Trial:
    def __init__(self, model: Model, vocab_size: int, seq_len: int, isolated: bool, packs: bool) -> None:
        self._model, self._isolated, self._packs = model, isolated, packs
        # Control tokens lie at the ends of a vocabulary, and some call for an image.
        self._ids = np.arange(vocab_size // 4, vocab_size // 2 + 1)
        self._size = max(1, min(_LONGEST, seq_len // 3))

    def _texts(self, count: int) -> Ints:
        return np.resize(np.random.default_rng(0).permutation(self._ids), (count, self._size))

    def reads(self, presentation: Presentation) -> bool:
        """Whether the outputs for a document are those that it has alone, whatever lies before and after it.

        Two rows trade all but one document each. So the model sees the same tokens in both calls, and even a mixture
        of experts rounds alike.
        """
        a, b, x, y, p, q = self._texts(6)
        rows, traded = [[a, x, p], [b, y, q]], [[b, x, q], [a, y, p]]
        if not (packs := self._packs or presentation.format == "flat"):
            rows, traded = [row[1:] for row in rows], [row[1:] for row in traded]
        start = self._size * packs

        def outputs(given: list[list[Ints]]) -> Array:
            found = self._per_position(self._inputs(np.array(given), presentation))
            return found.reshape(2, -1, found.shape[-1])[:, start : start + self._size].reshape(-1, found.shape[-1])

        with self._running():
            plain = outputs(rows)
            noise, leak = (change(plain, outputs(given)).max() for given in (rows, traded))
            if not np.isfinite(noise):
                raise Failed("its outputs are not finite")
            if not leak <= max(_LEAK, 3 * noise):
                return False
            if presentation.format == "shifted":
                alone = self._inputs(np.array([[x], [y]]), presentation) | {"segment_ids": np.ones((2, len(x)), int)}
            else:
                alone = {"input_ids": np.array([x, y]), "attention_mask": np.ones((2, len(x)), int), "use_cache": False}
            return bool(change(plain, self._per_position(alone).reshape(plain.shape)).mean() <= MOVED)

    def runs(self) -> None:
        """Raises unless the model takes the format `padded`."""
        ids = self._texts(1)
        with self._running():
            self._call({"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache": False})

    def labels(self) -> Labels:
        """The labels with which the model's own loss is that of the targets."""
        ids, targets = self._texts(2)[:, None]
        labels = np.where(np.arange(self._size) == 0, targets, IGNORE)  # a model that shifts these has none left
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache": False}
        given |= {"labels": labels, "shift_labels": targets}
        with self._running():
            one, two = (self._call(given | {"num_items_in_batch": np.array(count)}) for count in (1.0, 2.0))
            first, second = (float(_loss(output)) for output in (one, two))
            of_label = np.nan  # the loss of the one label, as it stands
            if (logits := _logits(one, ids.shape)) is not None:
                of_label = -as_numpy(logits[0, 0].float().log_softmax(-1))[targets[0, 0]]
        # The difference leaves out a router's loss, and any other that is added.
        summed = 2 * (first - second)
        if summed == 0:
            return "aligned" if np.isclose(first, of_label, rtol=0.01) else "none"
        # Any other loss that follows the count is taken as meant: it may be the user's own, and no cross-entropy.
        of_labels = self._size > 1 and np.isclose(summed, of_label, rtol=0.01)
        return "shifted" if np.isfinite(summed) and not of_labels else "none"

    def _inputs(self, texts: Ints, presentation: Presentation) -> dict[str, Any]:
        """`texts` is (rows, texts, tokens). The last text of a row stands for its padding."""
        rows, count, size = texts.shape
        shape = (1, -1) if presentation.format == "flat" else (rows, -1)
        found: dict[str, Any] = {
            "input_ids": texts.reshape(shape),
            "position_ids": np.tile(np.arange(size), rows * count).reshape(shape),
        }
        if presentation.format == "shifted":
            segments = np.tile(np.repeat(np.arange(1, count + 1) % count, size), (rows, 1))
            return found | {"segment_ids": segments} if self._isolated else found
        if presentation.format == "flat" or (self._isolated and presentation.bounds):
            edges = np.arange(0, texts.size + 1, size, dtype=np.int32)
            found |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": size, "max_length_k": size}
        return found | {"use_cache": False}

    def _per_position(self, inputs: dict[str, Any]) -> Array:
        """The model's outputs. Where it returns only a loss, those of the transformers model that it holds."""
        ids, held, inside = inputs["input_ids"], self._model.held, []
        if self._model.inner is None:  # it may need targets, or give only the last position's logits without them
            inputs = inputs | {key: ids for key in _TARGETS if self._model.takes(key, by_name=True)}
        with contextlib.ExitStack() as stack:
            if held is not None:
                stack.enter_context(held.module.register_forward_hook(lambda *call: inside.append(call[-1])))
            output = self._call(inputs)
        for found in (output, *inside[:1]):
            if (values := _logits(found, ids.shape)) is not None:
                return as_numpy(values.flatten(2))
        raise Failed("it returns no outputs for each position")

    def _call(self, inputs: dict[str, Any]) -> Any:
        """Gives the model those of the inputs that it has a name for."""
        torch, model = sys.modules["torch"], self._model
        given = {
            name: torch.tensor(value, device=model.device) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
            if model.takes(name) or name == "input_ids"
        }
        first = next(iter(inspect.signature(model.module.forward).parameters.values()))
        is_named = model.takes("input_ids", by_name=True) or first.kind in (first.VAR_KEYWORD, first.VAR_POSITIONAL)
        by_place = () if is_named else (given.pop("input_ids"),)
        if self._in_place_of_zeros:
            return torch.func.functional_call(model.module, self._in_place_of_zeros, by_place, given)
        return model.module(*by_place, **given)

    @functools.cached_property
    def _in_place_of_zeros(self) -> dict[str, Any]:
        """A user's model may start with projections of zeros, through which nothing leaks until it has learnt."""
        torch = sys.modules["torch"]
        weights = self._model.module.named_parameters() if self._model.inner is None else ()
        return {name: torch.randn_like(one) / 10 for name, one in weights if one.ndim > 1 and not one.any()}

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(list(self._model.module.modules())))
            for part in self._model.module.modules():
                if hasattr(part, "layers_are_rescaled"):
                    stack.callback(_rescale, part, part.layers_are_rescaled)
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if "torch._dynamo" in sys.modules:  # or compiled layers would be compiled again for these shapes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                yield
            except Failed:
                raise
            except Exception as error:  # a model can fail in any way that Python can
                raise Failed(f"it raises {error!r:.200}") from error


def _rescale(rwkv: Any, rescaled: bool) -> None:
    """RWKV divides its weights in place when it is run in eval mode, and weights that are loaded later would be hit."""
    rwkv.training = not rescaled
    rwkv._rescale_layers()


def _logits(output: Any, shape: tuple[int, ...]) -> Any:
    """The first part of a model's output that has a vector for each position, or None."""
    if isinstance(output, dict):
        parts: list[Any] = [output.get("logits"), *output.values()]
    else:
        parts = [*output] if isinstance(output, tuple | list) else [getattr(output, "logits", output)]
    return next((one for one in parts if getattr(one, "ndim", 0) > 2 and tuple(one.shape[:2]) == shape), None)


def _loss(output: Any) -> Any:
    """Where transformers' Trainer looks for it."""
    return output["loss"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output.loss
