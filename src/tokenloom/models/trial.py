"""Runs a model on a few made-up tokens, to see how it reads a format. The model is left as it was."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.formats import Labels, Presentation
from tokenloom.encode.evaluating import evaluating
from tokenloom.models.outputs import MOVED, as_numpy, change
from tokenloom.models.structure import Model

# Two calls of a trial do the same sums in another order, so a model that does not leak comes far below this.
_LEAK = 1e-4
_LONGEST = 6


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
            self._call(self._model.module, {"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache": False})

    def labels(self) -> Labels:
        """The labels with which the model's own loss is that of the targets."""
        ids, targets = self._texts(2)[:, None]
        labels = np.where(np.arange(self._size) == 0, targets, IGNORE)  # a model that shifts these has none left
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "use_cache": False}
        given |= {"labels": labels, "shift_labels": targets}
        torch, module = sys.modules["torch"], self._model.module if self._model.inner is None else self._model.inner
        with self._running():
            one, two = (self._call(module, given | {"num_items_in_batch": np.array(count)}) for count in (1.0, 2.0))
            logits = _field(one, "logits")[0].float()
            each = as_numpy(
                torch.nn.functional.cross_entropy(logits, torch.tensor(targets[0]).to(logits.device), reduction="none")
            )
            first, second = (float(_field(output, "loss")) for output in (one, two))
        # The difference leaves out a router's loss, and any other that is added.
        summed = 2 * (first - second)
        if summed == 0:
            return "aligned" if np.isclose(first, each[0], rtol=0.01) else "none"
        # Any other loss that follows the count is taken as meant: it may be the user's own, and no cross-entropy.
        of_labels = len(each) > 1 and np.isclose(summed, each[0], rtol=0.01)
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
        output = self._call(self._model.module, inputs)
        values = output if hasattr(output, "shape") else getattr(output, "logits", None)
        values = output[0] if values is None else values
        if values.ndim < 3 or tuple(values.shape[:2]) != inputs["input_ids"].shape:
            raise Failed(f"it returns the shape {tuple(values.shape)}, and not outputs for each position")
        return as_numpy(values.flatten(2))

    def _call(self, module: Any, inputs: dict[str, Any]) -> Any:
        """Gives the model those of the inputs that it has a name for."""
        torch, parameters = sys.modules["torch"], inspect.signature(module.forward).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        given = {
            name: torch.tensor(value, device=self._model.device) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
            if takes_any or name in parameters or name == "input_ids"
        }
        first = next(iter(parameters.values()))
        by_place = "input_ids" not in parameters and first.kind not in (first.VAR_KEYWORD, first.VAR_POSITIONAL)
        return module(given.pop("input_ids"), **given) if by_place else module(**given)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(list(self._model.module.modules())))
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


def _field(output: Any, name: str) -> Any:
    return output[name] if isinstance(output, dict) else getattr(output, name)
