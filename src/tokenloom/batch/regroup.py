"""Makes a micro-batch of any of a padded batch's rows, trimmed to the longest of them."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.batch import slicing
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.place import BatchPlace
from tokenloom.batch.unpacked import Unpacked
from tokenloom.errors import TokenloomError
from tokenloom.order.stream import Rows

_TARGETS = ("targets", "shift_labels")


def row_widths(place: BatchPlace) -> Ints:
    """The positions that each row fills: of a pair, those of its longer side."""
    return place.rows.length if place.unpacked is None else place.unpacked.widths


def require_bare_padding(batch: dict[str, Any], place: BatchPlace) -> None:
    """Raises if a target was put into the padding, where trimming would lose it."""
    for side, name in itertools.product(place.builder.shape.sides, _TARGETS):
        if (targets := batch.get(side + name)) is not None:
            is_target = targets != IGNORE
            is_target = np.asarray(is_target.cpu() if hasattr(is_target, "cpu") else is_target)
            if (is_target & (np.arange(is_target.shape[1]) >= row_widths(place)[:, None])).any():
                raise TokenloomError(
                    f"split(max_tokens=) trims the padding, and {side}{name} has been given targets there. "
                    "Split it first, and change each part."
                )


def part_of(batch: dict[str, Any], place: BatchPlace, taken: Ints) -> tuple[dict[str, Any], BatchPlace]:
    """The values and the place of a micro-batch of these rows. Without any, it has one empty row."""
    shape = place.builder.shape
    widths = row_widths(place)
    least = shape.run.recipe.align
    needed = max(least, int(widths[taken].max(initial=0)))
    width = slicing.width_of(batch, shape) or needed
    needed = min(needed, width)
    if not len(taken):
        values = _without_loss(slicing.padded_part(batch, len(widths), np.array([0]), width, least), batch, place)
        return values, _place_of(place, Rows.empty(1), Unpacked(*np.array([[0], [0], [0], [least]])))
    values = slicing.padded_part(batch, len(widths), taken, width, needed)
    if place.unpacked is not None:
        return values, replace(place, unpacked=place.unpacked[taken])
    for side, end in itertools.product(shape.sides, "qk"):
        if (edges := batch.get(key := f"{side}cu_seq_lens_{end}")) is not None:
            own = _bounds_of(np.array(edges.tolist()), taken, width, needed)
            values[key] = slicing.like(edges, own)
            if (longest := f"{side}max_length_{end}") in values:
                values[longest] = int(np.diff(own).max())
    return values, _place_of(place, place.rows[taken], None)


def _place_of(place: BatchPlace, rows: Rows, unpacked: Unpacked | None) -> BatchPlace:
    """A place in the same step that holds just these rows."""
    plan = replace(place.plan, own=rows, located=place.builder.shape.locate(rows), derived={})
    return BatchPlace(place.builder, plan, 0, len(rows), unpacked)


def _bounds_of(edges: Ints, taken: Ints, width: int, needed: int) -> Any:
    """The bounds of sequences in the rows `taken`, once those are trimmed from `width` to `needed`."""
    rows, columns = np.divmod(edges, width)
    kept = np.isin(rows, taken) & (columns < needed)
    inside = np.searchsorted(taken, rows[kept]) * needed + columns[kept]
    return np.union1d(inside, np.arange(len(taken) + 1) * needed).astype(np.int32)


def _without_loss(values: dict[str, Any], batch: dict[str, Any], place: BatchPlace) -> dict[str, Any]:
    """Turns the values of one position into those of an empty row."""
    blank = _blank(values, batch)
    fillers = {"input_ids": place.builder.presentation.pad_id, "attention_mask": 1}
    fillers |= dict.fromkeys((*_TARGETS, "labels"), IGNORE)
    for side, (name, filler) in itertools.product(place.builder.shape.sides, fillers.items()):
        if side + name in blank:
            blank[side + name] = _filled(blank[side + name], filler)
    return blank


def _blank(part: Any, whole: Any) -> Any:
    """Puts 0 or None into all that was taken from rows. What was handed on whole stays."""
    if isinstance(part, dict):
        return {key: _blank(value, whole[key]) for key, value in part.items()}
    if part is whole:
        return part
    return [None] if isinstance(part, list) else _filled(part, 0)


def _filled(array: Any, value: int) -> Any:
    if hasattr(array, "new_full"):
        return array.new_full(array.shape, value)
    return np.full(array.shape, value, array.dtype)
