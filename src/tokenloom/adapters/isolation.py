"""Tells whether a model keeps the documents of a packed row apart, by trying it on one."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenloom.adapters.feeds import holds_tokens
from tokenloom.batch.batch import Batch
from tokenloom.errors import TokenloomError
from tokenloom.loader import Loader
from tokenloom.models.outputs import POSITION_TOLERANCE, as_numpy, relative_difference
from tokenloom.user_code.eval_mode import evaluating

_STEPS_SEARCHED = 64
_PADDED_HINT = 'With format="padded", each document has a row of its own.'


def check_isolation(model: Callable[..., Any], loader: Loader, *, tolerance: float = 1e-3) -> None:
    """Raises unless the outputs for a packed document depend neither on the one before it nor on its place in the row.

    `model` is called four times as `model(**batch.inputs)` on up to two of the loader's rows, and returns an array of
    shape (rows, width, ...) or an object with `logits`. A torch module runs in eval mode and is left as it was.
    `tolerance` is the change that counts as none, relative to the size of a position's outputs.
    """
    if loader.format == "padded":
        return  # no row holds two documents
    # 1. Run a packed row as it is (twice), with its first document changed, and with two documents swapped.
    batch, row, middle, end = _find_packed_row(loader)
    inputs = {name: as_numpy(value) if hasattr(value, "shape") else value for name, value in batch.inputs.items()}
    changed = inputs | {"input_ids": inputs["input_ids"].copy()}
    ids = changed["input_ids"][row, :middle]
    # One id throughout, since attention that averages over many would hide a change that averages out.
    ids[:] = next((other for other in inputs["input_ids"][row] if other != ids[0]), ids[0] == 0)
    torch = sys.modules.get("torch")
    with evaluating(list(model.modules()) if torch and isinstance(model, torch.nn.Module) else []):
        baseline, repeated, first_changed, swapped = (
            _run(model, given, batch["input_ids"])[row, :end]
            for given in (inputs, inputs, changed, _swapped(inputs, row, middle, end))
        )

    # 2. The outputs must be repeatable and follow the inputs. Comparisons are negated so that NaN fails them.
    if not relative_difference(baseline, repeated).max() <= tolerance:
        raise TokenloomError("The model's outputs are not finite, or differ between calls. Turn off its dropout.")
    if not relative_difference(baseline[:middle], first_changed[:middle]).max() > tolerance:
        raise TokenloomError("The model's outputs do not follow its input_ids, so nothing can be told from them.")
    # 3. The second document's outputs must depend neither on the first nor on its place.
    if not (leak := relative_difference(baseline[middle:], first_changed[middle:]).max()) <= tolerance:
        remedy = "Let a position attend only to those with the same segment_ids"
        if "segment_ids" not in inputs:
            remedy = "Pass it no attention_mask and no cache, or try another attn_implementation"
        raise TokenloomError(
            f"The model does not keep packed documents apart: changing one changed the outputs for the next by "
            f"{leak:.2g} of their size. {remedy}. {_PADDED_HINT}"
        )
    shift = relative_difference(baseline[middle:], swapped[: end - middle]).mean()
    if not shift <= max(POSITION_TOLERANCE, tolerance):
        raise TokenloomError(
            f"The model's outputs for a packed document depend on its place in the row, by {shift:.2g} of their size. "
            f"Make it use position_ids. {_PADDED_HINT}"
        )


def _find_packed_row(loader: Loader) -> tuple[Batch, int, int, int]:
    """A small batch, a row of it that starts with two documents, and where each of them ends."""
    for step in range(min(_STEPS_SEARCHED, loader.cursor.steps) if holds_tokens(loader) else 0):
        whole = loader[step]
        # Two rows, because without bounds FlashAttention finds the documents only where there is just one.
        for batch in whole.split(-(-len(whole.lengths) // 2)):
            lengths = [batch.lengths.sum()] if loader.format == "flat" else batch.lengths
            for row, length in enumerate(lengths):
                edges = [*np.flatnonzero(as_numpy(batch["position_ids"])[row, :length] == 0), length]
                if len(edges) > 2:
                    return batch, row, int(edges[1]), int(edges[2])
    raise TokenloomError(
        f"No row of the loader's first {_STEPS_SEARCHED} steps holds two isolated documents, so there is nothing to "
        "check. Documents are kept apart with layout: pack or isolate: true."
    )


def _swapped(inputs: dict[str, Any], row: int, middle: int, end: int) -> dict[str, Any]:
    """A copy of the inputs in which the row's first two documents have changed places."""
    result = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    for name in ("input_ids", "position_ids"):
        result[name][row, :end] = np.roll(inputs[name][row, :end], -middle)
    if "segment_ids" in result:
        result["segment_ids"][row, :end] = np.repeat([1, 2], [end - middle, middle])
    for name in {"cu_seq_lens_q", "cu_seq_lens_k"} & result.keys():
        start = row * inputs["input_ids"].shape[1]
        result[name][inputs[name] == start + middle] = start + end - middle
    return result


def _run(model: Any, inputs: dict[str, Any], like: Any) -> Any:
    """Calls the model on arrays of the same type as `like`, and returns its logits."""
    if not isinstance(like, np.ndarray):
        import torch

        device = next(model.parameters(), like).device if isinstance(model, torch.nn.Module) else like.device
        inputs = {
            name: torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
    output = model(**inputs)
    output = getattr(output, "logits", output)
    if tuple(getattr(output, "shape", ())[:2]) != tuple(like.shape):
        raise TokenloomError(
            f"The model should return an array that starts with the shape {tuple(like.shape)}, or an object with such "
            f"logits (got {getattr(output, 'shape', type(output).__name__)}). Wrap it in a function that does."
        )
    return output
