"""Runs a model on a few made-up tokens, to test how it reads a batch format. The model is left as it was."""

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
from tokenloom.batch.shape import Labels, Presentation
from tokenloom.models.outputs import POSITION_TOLERANCE, as_numpy, relative_difference
from tokenloom.models.structure import Model
from tokenloom.user_code.eval_mode import evaluating

# Two calls of a trial do the same sums in another order, so a model that does not leak comes far below this.
_LEAK = 1e-4
_LONGEST = 6  # tokens in a made-up document
_TARGETS = ("targets", "labels", "shift_labels")


class TrialFailed(Exception):
    """The trial has no verdict: the model raised, or returned nothing that can be judged."""


class Trial:
    """Small forward passes that show whether a model keeps documents apart, and which labels its loss needs."""

    def __init__(self, model: Model, vocab_size: int, seq_len: int, isolated: bool, packs: bool) -> None:
        """`isolated` says that the run isolates documents, and `packs` that a row may hold several such."""
        self._model = model
        self._isolated = isolated
        self._packs = packs
        # Control tokens lie at the ends of a vocabulary, and some call for an image.
        self._ids = np.arange(vocab_size // 4, vocab_size // 2 + 1)
        self._document_length = max(1, min(_LONGEST, seq_len // 3))

    def _documents(self, count: int) -> Ints:
        """`count` made-up documents of equal length, the same on every call."""
        return np.resize(np.random.default_rng(0).permutation(self._ids), (count, self._document_length))

    def reads(self, presentation: Presentation, both_sides: bool = False) -> bool:
        """Whether the model's outputs for a document in this format are those that it gives for it alone.

        Two rows trade all but one document each. So the model sees the same tokens in both calls, and even a mixture of
        experts rounds alike. A model that looks to `both_sides` would not notice a trade within the one row of `flat`,
        so it gets other neighbours.
        """
        # The outputs for x and y are compared. a and b lie before them, and p and q after.
        a, b, x, y, p, q = self._documents(6)
        rows = [[a, x, p], [b, y, q]]
        traded = [[b, x, q], [a, y, p]]
        if both_sides:
            traded = [[b, x, b], [b, y, b]]
        start = self._document_length
        if not (self._packs or presentation.format == "flat"):
            rows = [row[1:] for row in rows]
            traded = [row[1:] for row in traded]
            start = 0

        def outputs(given: list[list[Ints]]) -> Array:
            found = self._outputs_per_position(self._inputs(np.array(given), presentation))
            return found.reshape(2, -1, found.shape[-1])[:, start : start + self._document_length].reshape(
                -1, found.shape[-1]
            )

        with self._running():
            # 1. Trading the neighbours may change the outputs little more than repeating the call does.
            plain = outputs(rows)
            noise = relative_difference(plain, outputs(rows)).max()
            leak = relative_difference(plain, outputs(traded)).max()
            if not np.isfinite(noise):
                raise TrialFailed("its outputs are not finite")
            if not leak <= max(_LEAK, 3 * noise):
                return False
            # 2. They must also be close to those of each document in a row of its own.
            if presentation.format == "shifted":
                alone = self._inputs(np.array([[x], [y]]), presentation) | {"segment_ids": np.ones((2, len(x)), int)}
            else:
                alone = {"input_ids": np.array([x, y]), "attention_mask": np.ones((2, len(x)), int), "use_cache": False}
            return bool(
                relative_difference(plain, self._outputs_per_position(alone).reshape(plain.shape)).mean()
                <= POSITION_TOLERANCE
            )

    def runs(self) -> None:
        """Raises Failed unless the model runs on a batch in the format `padded`."""
        ids = self._documents(1)
        with self._running():
            self._call({"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache": False})

    def labels(self) -> Labels:
        """Which labels make the model's own loss that of the targets: "shifted", "aligned" or "none".

        The model is called with `num_items_in_batch` 1 and 2. A loss that changes divides by that count. The loss is
        also compared with the cross-entropy of the one label, to see whether the model reads `labels` unshifted.
        """
        ids, targets = self._documents(2)[:, None]
        labels = np.where(
            np.arange(self._document_length) == 0, targets, IGNORE
        )  # a model that shifts these has none left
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
        of_labels = self._document_length > 1 and np.isclose(summed, of_label, rtol=0.01)
        return "shifted" if np.isfinite(summed) and not of_labels else "none"

    def unshifted_labels(self) -> Labels:
        """The same for targets that are about their own positions: "aligned" if the loss ignores the count."""
        ids, targets = self._documents(2)[:, None]
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": targets, "shift_labels": targets}
        with self._running():
            first, second = (float(_loss(self._call(given | {"num_items_in_batch": np.array(n)}))) for n in (1.0, 2.0))
        return "aligned" if first == second else "shifted"

    def _inputs(self, texts: Ints, presentation: Presentation) -> dict[str, Any]:
        """A batch in this format. `texts` is (rows, texts, tokens), and a row's last text stands for its padding."""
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

    def _outputs_per_position(self, inputs: dict[str, Any]) -> Array:
        """The model's outputs. Where it returns only a loss, those of the transformers model that it holds."""
        ids = inputs["input_ids"]
        held = self._model.held
        inside = []
        if self._model.inner is None:  # it may need targets, or give only the last position's logits without them
            inputs = inputs | {key: ids for key in _TARGETS if self._model.takes(key, by_name=True)}
        with contextlib.ExitStack() as stack:
            if held is not None:
                stack.enter_context(held.module.register_forward_hook(lambda *call: inside.append(call[-1])))
            output = self._call(inputs)
        for found in (output, *inside[:1]):
            if (values := _logits(found, ids.shape)) is not None:
                return as_numpy(values.flatten(2))
        raise TrialFailed("it returns no outputs for each position")

    def _call(self, inputs: dict[str, Any]) -> Any:
        """Calls the model with those of the inputs that it takes, as tensors on its device."""
        torch = sys.modules["torch"]
        model = self._model
        given = {
            name: torch.tensor(value, device=model.device) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
            if model.takes(name) or name == "input_ids"
        }
        first = next(iter(inspect.signature(model.module.forward).parameters.values()))
        is_named = model.takes("input_ids", by_name=True) or first.kind in (first.VAR_KEYWORD, first.VAR_POSITIONAL)
        by_place = () if is_named else (given.pop("input_ids"),)
        if self._stand_in_weights:
            return torch.func.functional_call(model.module, self._stand_in_weights, by_place, given)
        return model.module(*by_place, **given)

    @functools.cached_property
    def _stand_in_weights(self) -> dict[str, Any]:
        """Random stand-ins for the weight matrices of a user's own model that are all zero.

        Nothing leaks through a projection of zeros until it has been trained, so a new model would pass any trial.
        """
        torch = sys.modules["torch"]
        weights = self._model.module.named_parameters() if self._model.inner is None else ()
        return {name: torch.randn_like(one) / 10 for name, one in weights if one.ndim > 1 and not one.any()}

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Puts the model in eval mode, restores it and the CPU's random state, and turns any error into Failed."""
        torch = sys.modules["torch"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(list(self._model.module.modules())))
            for part in self._model.module.modules():
                if hasattr(part, "layers_are_rescaled"):
                    stack.callback(_restore_rwkv_scale, part, part.layers_are_rescaled)
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if "torch._dynamo" in sys.modules:  # or compiled layers would be compiled again for these shapes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                yield
            except TrialFailed:
                raise
            except Exception as error:  # a model can fail in any way that Python can
                raise TrialFailed(f"it raises {error!r:.200}") from error


def _restore_rwkv_scale(rwkv: Any, rescaled: bool) -> None:
    """Restores the scale of an RWKV model's weights.

    RWKV divides them in place when it is run in eval mode, and weights that are loaded later would be hit.
    """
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
    """The loss in a model's output, taken from where transformers' Trainer looks for it."""
    if isinstance(output, dict):
        return output["loss"]
    return output[0] if isinstance(output, tuple) else output.loss
