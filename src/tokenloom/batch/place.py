"""Where a batch lies in its run, and what is read from there only when it is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tokenloom.arrays import Ints, expand
from tokenloom.batch.blanking import Marks
from tokenloom.batch.columns import PlanColumns, laid_out, positions_of
from tokenloom.batch.segments import SegmentTable
from tokenloom.batch.shape import BatchShape, Formatter, Presentation
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.tensors import Tensors
from tokenloom.batch.unpacked import Unpacked
from tokenloom.errors import TokenloomError
from tokenloom.order.assignment import Assignment
from tokenloom.order.stream import Rows


class Builder(Protocol):
    """What a batch asks of the BatchBuilder that made it."""

    shape: BatchShape
    assignment: Assignment
    presentation: Presentation
    formatter: Formatter
    tensors: Tensors

    def part(self, plan: StepPlan, step: int, start: int, stop: int) -> dict[str, Any]: ...
    def epoch_in(self, plan: StepPlan, step: int) -> int: ...
    def text_bytes(self, rows: Rows, step: int, unpacked: Unpacked | None = None) -> Ints: ...
    def blank_marks(self, rows: Rows, step: int, unpacked: Unpacked | None = None) -> Marks | None: ...


@dataclass(slots=True)
class BatchPlace:
    """A batch's position in its run: it holds the rows `plan.own[start:stop]`."""

    builder: Builder
    plan: StepPlan
    start: int
    stop: int
    unpacked: Unpacked | None
    """In the format `padded`, maps the batch's rows to those packed rows."""

    @property
    def rows(self) -> Rows:
        return self.plan.own[self.start : self.stop]

    def segments(self) -> SegmentTable:
        return SegmentTable.of_rows(self.builder.shape.sources, self.rows).in_unpacked(self.unpacked)

    def column(self, name: str, batch: Mapping[str, Any], step: int) -> Any:
        """A kept column of the batch that lies here."""
        columns = self.builder.shape.columns
        kept = columns.types[name]
        hand_over = self.builder.tensors.hand_over
        if kept.per == "token":

            def of_side(table: SegmentTable, numbers: Ints, positions: Ints, shape: tuple[int, int]) -> Any:
                values = laid_out(columns.of_targets(name, table), positions, shape)
                if marks := self.builder.blank_marks(self.rows, step, self.unpacked):
                    lost = marks[numbers].positions(shape, self.builder.presentation.format == "flat")[1]
                    values[np.unravel_index(lost, shape)] = 0
                return hand_over(values)

            return self._by_side(batch, of_side)
        if kept.dtype == "json" or kept.shape or self.unpacked is not None:
            return hand_over(columns.of_segments(name, self.segments()))
        if (planned := self.plan.derived.get("columns")) is None:
            planned = self.plan.derived["columns"] = PlanColumns(columns, self.plan.own)
        return hand_over(planned.numbers(name)[planned.edges[self.start] : planned.edges[self.stop]].copy())

    def spread(self, values: Any, missing: float | None, batch: Mapping[str, Any]) -> Any:
        """Gives each position of the batch that lies here the value of its segment."""
        is_tensor = hasattr(values, "new_zeros")
        if not is_tensor:
            try:
                values = np.asarray(values, np.float64 if isinstance(values, list) and None in values else None)
            except ValueError:
                values = np.asarray(None)
            if values.dtype.kind not in "biuf":
                raise TokenloomError(
                    "spread takes numbers, one for each segment. Turn other values into numbers first."
                )
        if values.shape[:1] != (count := len(self.segments()),):
            raise TokenloomError(
                f"spread takes a value for each of {count} segments (got shape {tuple(values.shape)})."
            )
        if (gaps := values != values).any():
            if missing is None:
                raise TokenloomError(
                    "spread got None or NaN for a segment, which would make the loss NaN. A null, or a source that "
                    "lacks the column, gives that. Say what stands in for it: batch.spread(values, missing=1)."
                )
            values = values.masked_fill(gaps, missing) if is_tensor else np.where(gaps, missing, values)

        def of_side(table: SegmentTable, numbers: Ints, positions: Ints, shape: tuple[int, int]) -> Any:
            owners = numbers[expand(table.size)[0]]
            if not is_tensor:
                return self.builder.tensors.hand_over(laid_out(values[owners], positions, shape))
            found = values.new_zeros((shape[0] * shape[1], *values.shape[1:]))
            found[positions] = values[owners]
            return found.reshape(*shape, *values.shape[1:])

        return self._by_side(batch, of_side)

    def _by_side(
        self, batch: Mapping[str, Any], make: Callable[[SegmentTable, Ints, Ints, tuple[int, int]], Any]
    ) -> Any:
        """An array like the batch's `input_ids`, or one for each side. `make` gets a side's segments, their numbers
        among all, where their positions lie, and the shape."""
        sides = self.builder.shape.sides
        if not sides:
            raise TokenloomError("These rows have no positions, so their columns have one value for each row.")
        table = self.segments()
        found = {}
        for number, side in enumerate(sides):
            own = np.arange(number, len(table), len(sides))
            rows, width = batch[f"{side}input_ids"].shape
            positions = positions_of(table[own], (rows, width), self.builder.presentation.format == "flat")
            found[side.rstrip("_")] = make(table[own], own, positions, (rows, width))
        return found if len(sides) > 1 else found[""]
