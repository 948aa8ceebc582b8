"""Slices a batch's values, including any that the user added or changed, into micro-batches."""

from typing import Any

from tokenloom.arrays import Ints
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.shape import BatchShape
from tokenloom.errors import TokenloomError

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def _copy(value: Any) -> Any:
    if hasattr(value, "clone"):
        return value.clone()
    return value.copy() if hasattr(value, "copy") else value


def rows_of(value: Any, rows: int, part: slice) -> Any:
    """Copies the rows `part` of a value that has one entry per row. Any other value is returned whole."""
    if isinstance(value, dict):
        return {key: rows_of(item, rows, part) for key, item in value.items()}
    shape = (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
    return _copy(value[part]) if shape[:1] == (rows,) else value


def like(original: Any, value: Any) -> Any:
    """Converts `value` to a tensor on the device of `original`, if that is a tensor."""
    if not hasattr(original, "new_tensor"):
        return value
    return value.to(original.device) if hasattr(value, "to") else original.new_tensor(value)


def padded_part(values: dict[str, Any], rows: int, taken: Ints, width: int, needed: int) -> dict[str, Any]:
    """Selects the rows `taken` of per-row values, and trims per-position values from `width` to `needed`."""

    def cut(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return padded_part(value, rows, taken, width, needed)
        if isinstance(value, list | tuple):
            return [value[row] for row in taken.tolist()] if len(value) == rows else value
        shape = tuple(getattr(value, "shape", ()))
        if shape[:1] != (rows,):
            return value
        if len(shape) > 2 and shape[-2:] == (width, width) and "mask" in str(key):  # of each position by each
            return value[..., :needed, :needed][taken]
        return (value[:, :needed] if shape[1:2] == (width,) else value)[taken]

    return {key: cut(key, value) for key, value in values.items()}


def _id_keys(shape: BatchShape) -> list[str]:
    return [f"{side}input_ids" for side in shape.sides]


def width_of(batch: dict[str, Any], shape: BatchShape) -> int | None:
    """The width of the batch's token sequences, or None if it has none."""
    return next((int(batch[key].shape[1]) for key in _id_keys(shape) if key in batch), None)


def require_rows(batch: dict[str, Any], shape: BatchShape, rows: int) -> None:
    """Raises if rows were added to the batch or removed from it."""
    for key in (shape.rows_key, *_id_keys(shape)):
        if key in batch and len(batch[key]) != rows:
            raise TokenloomError(
                f"split follows the batch's {rows} rows, and its {key} has been changed to {len(batch[key])}. "
                "Split it first, and change each part."
            )


def flat_parts(
    batch: dict[str, Any], sides: tuple[str, ...], micros: list[dict[str, Any]], parts: list[slice], empty: list[bool]
) -> None:
    """Slices the batch's values into `micros`: micro-batches in the format `flat`, newly read from the store.

    A part keeps its own bounds of sequences. One that is `empty` has one position without loss, which the batch lacks.
    """
    # 1. Check that each side still has the total width of its parts.
    widths = {side: [micro[f"{side}input_ids"].shape[1] for micro in micros] for side in sides}
    totals = {
        side: sum(w for w, is_empty in zip(widths[side], empty, strict=True) if not is_empty) or widths[side][0]
        for side in sides
    }
    for side in sides:
        if (ids := batch.get(f"{side}input_ids")) is not None and tuple(ids.shape) != (1, totals[side]):
            raise TokenloomError(
                f"split follows the batch's shape, (1, {totals[side]}), and its {side}input_ids has been changed to "
                f"{tuple(ids.shape)}. Split it first, and change each part."
            )
    # 2. Slice per-position values by width, and per-row values by row.
    starts = dict.fromkeys(sides, 0)
    for number, (micro, part) in enumerate(zip(micros, parts, strict=True)):
        values = {}
        for key, value in batch.items():
            side = next((side for side in sides if key.startswith(side)), sides[0])
            by_position = tuple(getattr(value, "shape", ()))[:2] == (1, totals[side])
            if key in micro and (key.removeprefix(side) in _BOUNDS or (by_position and empty[number])):
                values[key] = like(value, micro[key])
            elif by_position:
                start = 0 if empty[number] else starts[side]
                values[key] = _copy(value[:, start : start + widths[side][number]])
                if key == f"{side}labels":  # it held the last target of the previous part
                    values[key][0, 0] = IGNORE
            else:
                values[key] = rows_of(value, parts[-1].stop, part)
        for side in sides:
            starts[side] += 0 if empty[number] else widths[side][number]
        micro.clear()
        micro.update(values)
