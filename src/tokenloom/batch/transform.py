"""Runs a loader's `transform` on a batch, and keeps the batch's keys in agreement with what it changed."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.batch.batch import Batch
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.place import Builder
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError, printable

_TARGETS = ("targets", "shift_labels", "labels")
# The keys that say how a row divides into documents, and that each format spells in its own way.
_STRUCTURE = ("position_ids", "segment_ids", "attention_mask", "cu_seq_lens_q", "cu_seq_lens_k")


def _numbers(value: Any) -> Array:
    """An array or a tensor as an array, which shares its memory where it can."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _has_aligned_labels(builder: Builder) -> bool:
    """Whether its `labels` equal its `shift_labels`."""
    objectives = (source.objective for source in builder.shape.sources if source.objective is not None)
    return builder.presentation.labels == "aligned" or not all(one.predicts_next for one in objectives)


def _moved_right(targets: Array) -> Array:
    labels = np.full_like(targets, IGNORE)
    labels[..., 1:] = targets[..., :-1]
    return labels


@dataclass(frozen=True)
class Transformed:
    """What a transform made of one rank's batch."""

    batch: Batch
    changed: frozenset[str]
    """The keys of targets and of structure that it still has, with other values."""
    gained: int
    """How many more targets it has than before. Mostly 0 or less."""
    gained_weight: float = 0.0
    """Likewise for the sum of its `loss_weights`, if the recipe has weights."""


@dataclass(frozen=True)
class Transform:
    """A user's function from a batch to the batch to serve. `recount` is the loader's argument."""

    function: Callable[[Batch], Mapping[str, Any]]
    recount: bool | None

    @classmethod
    def of(cls, function: Any, recount: bool | None) -> "Transform | None":
        """Checks the loader's arguments."""
        if recount is not None and not isinstance(recount, bool):
            raise TokenloomError(f"recount should be True or False (got {recount!r:.80}).")
        if function is None and recount is not None:
            raise TokenloomError("recount counts the targets that a transform leaves. Pass transform, or remove it.")
        if function is not None and not callable(function):
            raise TokenloomError(f"transform takes a function from a batch to a batch (got {function!r:.80}).")
        return None if function is None else cls(function, recount)

    @property
    def name(self) -> str:
        return printable(str(getattr(self.function, "__name__", type(self.function).__name__)))

    def error(self, step: int, problem: str) -> TokenloomError:
        return TokenloomError(f"Step {step:,}: the transform {self.name} {problem}")

    def apply(self, batch: Batch) -> Transformed:
        """Calls the function, which may change `batch` in place."""
        assert batch.place is not None
        builder = batch.place.builder
        sides = builder.shape.sides
        # 1. Note what the batch holds, and call the function.
        watched = (side + key for side in sides for key in (*_TARGETS, *_STRUCTURE))
        before = {key: _numbers(batch[key]).copy() for key in watched if key in batch}
        weights = None if builder.shape.weights is None else _numbers(batch[LOSS_WEIGHTS]).copy()
        batch = self._call(batch)
        after = {key: _numbers(batch[key]) for key in before if batch.get(key) is not None}
        changed = {key for key in after if not np.array_equal(before[key], after[key])}
        # 2. Models take their loss on one of two keys, so make each follow the other. Shifted `labels` lack a target.
        for side in sides:
            shifted = f"{side}shift_labels"
            labels = f"{side}labels"
            if shifted not in after or labels not in after:
                continue
            is_aligned = _has_aligned_labels(builder)
            if shifted in changed and labels not in changed:
                batch[labels] = after[shifted].copy() if is_aligned else _moved_right(after[shifted])
            elif labels in changed and shifted not in changed and is_aligned:
                after[shifted] = after[labels].copy()
                batch[shifted] = after[shifted]
                changed.add(shifted)
            elif labels in changed and shifted not in changed:
                raise self.error(
                    batch.step,
                    f'changed "{labels}" but not "{shifted}", on which the loss is taken. Change "{shifted}", and '
                    "the other will follow.",
                )
        # 3. Count the targets, unless the function has put them under a key of its own, or made them other than ids.
        gained = 0
        for key in changed & {side + name for side in sides for name in ("targets", "shift_labels")}:
            if after[key].dtype.kind == "i":
                gained += int(np.count_nonzero(after[key] != IGNORE) - np.count_nonzero(before[key] != IGNORE))
        gained_weight = 0.0 if weights is None else self._follow_targets(batch, weights, after)
        return Transformed(batch, frozenset(changed), gained, gained_weight)

    def _follow_targets(self, batch: Batch, before: Array, after: dict[str, Array]) -> float:
        """Takes the weight from targets that were removed, and returns how much the sum of the weights has grown."""
        if batch.get(LOSS_WEIGHTS) is None:
            raise self.error(batch.step, f'removed "{LOSS_WEIGHTS}", by whose sum the loss is divided. Keep it.')
        weights = _numbers(batch[LOSS_WEIGHTS])
        targets = after.get("targets", after.get("shift_labels"))
        if targets is not None and targets.dtype.kind == "i":
            if targets.shape != weights.shape:
                raise self.error(batch.step, f'gave the targets and "{LOSS_WEIGHTS}" different shapes. Change both.')
            if np.array_equal(weights, before) and not weights[targets != IGNORE].all():
                raise self.error(batch.step, f'added targets that weigh 0. Give them their "{LOSS_WEIGHTS}" too.')
            weights = np.where(targets == IGNORE, 0, weights).astype(np.float32)
            batch[LOSS_WEIGHTS] = weights
        return float(weights.sum(dtype=np.float64) - before.sum(dtype=np.float64))

    def _call(self, batch: Batch) -> Batch:
        """The function's result, as a batch with attributes."""
        try:
            result: object = self.function(batch)
        except Exception as error:
            raise self.error(batch.step, f"raised {type(error).__name__}: {printable(str(error)):.500}") from error
        if not isinstance(result, Mapping):
            found = "None" if result is None else f"a {type(result).__name__}"
            raise self.error(batch.step, f"returned {found}. Make it return the batch to serve, or a dict.")
        if isinstance(result, Batch) and getattr(result, "place", None) is not None and result.step == batch.step:
            return result
        items = dict(result)
        batch.clear()
        batch.update(items)
        return batch

    def carry_over(self, done: Transformed, other: Batch) -> None:
        """Writes a transform's changes into `other`: the same rows, as they are stored, in an adapter's format.

        All formats list the positions that are no padding in the same order, so values move by a pair of masks.
        """
        batch = done.batch
        assert batch.place is not None and other.place is not None
        formats = [one.place.builder.presentation.format for one in (batch, other) if one.place]

        def refuse(problem: str) -> TokenloomError:
            return self.error(
                batch.step,
                f'{problem}, so its batch cannot go from format="{formats[0]}" to the "{formats[1]}" that this model '
                f'needs. Give the loader format="{formats[1]}", and write the transform for that.',
            )

        # 1. Check that its rows and documents are still those of the step.
        key = "targets" if formats[0] == "shifted" else "shift_labels"
        if "shift_labels" not in other:
            raise refuse("is given rows that are not plain sequences")
        if batch.place.stop - batch.place.start != other.place.stop - other.place.start:
            raise refuse("returned only some rows")
        own = _inputs_mask(batch)
        for name in ("input_ids", key):
            if tuple(getattr(batch.get(name), "shape", ())) != own.shape:
                raise refuse(f'removed "{name}" or changed its shape')
        for name in sorted(done.changed & set(_STRUCTURE)):
            raise refuse(f'changed "{name}"')
        if formats[0] == "shifted" and (added := batch.keys() & {"labels", "shift_labels", "attention_mask"}):
            raise refuse(f'added "{min(added)}"')
        if (_numbers(batch[key])[~own] != IGNORE).any():
            raise refuse("put targets in the padding")
        # 2. Move its inputs and targets.
        theirs = _inputs_mask(other)
        _numbers(other["input_ids"])[theirs] = _numbers(batch["input_ids"])[own]
        targets = _numbers(other["shift_labels"])
        targets[theirs] = _numbers(batch[key])[own]
        if "labels" in other:
            is_aligned = _has_aligned_labels(other.place.builder)
            _numbers(other["labels"])[:] = targets if is_aligned else _moved_right(targets)
        # 3. Move the keys that it added, and the attributes.
        formats_own = {"input_ids", *_TARGETS, *_STRUCTURE, "max_length_q", "max_length_k"}
        rows = None if other.place.unpacked is None else other.place.unpacked.rows
        for name in [name for name in batch if name not in formats_own]:
            other[name] = _rearranged(batch[name], own, theirs, len(batch.lengths), rows)
        vars(other).update(vars(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        # Unlike pickle, it takes lambdas, closures and a notebook's functions.
        import cloudpickle  # type: ignore[import-untyped, unused-ignore]

        try:
            return _unpickled, (cloudpickle.dumps(self.function), self.recount)
        except Exception as error:
            raise TokenloomError(
                f"The transform {self.name} cannot be pickled with its loader ({printable(str(error)):.200}). Make it "
                "a function at the top of a module that can be imported, which opens what it needs when it is called."
            ) from error


def _unpickled(function: bytes, recount: bool | None) -> Transform:
    return Transform(pickle.loads(function), recount)


def _inputs_mask(batch: Batch) -> Array:
    """True at each position of the batch, as its format lays it out, that is no padding."""
    place = batch.place
    assert place is not None
    lengths = batch.lengths
    if place.builder.presentation.format == "flat":
        lengths = lengths.sum(keepdims=True)
        width = int(lengths[0]) or place.builder.shape.run.recipe.align
    elif place.unpacked is not None:
        width = place.unpacked.width
    else:
        width = place.plan.widths[batch.step - place.plan.steps.first]
    return np.arange(width) < lengths[:, None]


def _rearranged(value: Any, own: Array, theirs: Array, count: int, rows: Array | None) -> Any:
    """A value for each position or each of `count` rows, in another format. `rows` has the packed row of each there."""
    if isinstance(value, dict):
        return {key: _rearranged(item, own, theirs, count, rows) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [value[row] for row in rows.tolist()] if rows is not None and len(value) == count else value
    shape = tuple(getattr(value, "shape", ()))
    if shape[:2] == own.shape:
        size = (*theirs.shape, *shape[2:])
        found = value.new_zeros(size) if hasattr(value, "new_zeros") else np.zeros(size, value.dtype)
        found[theirs] = value[own]
        return found
    return value[rows] if rows is not None and shape[:1] == (count,) else value
