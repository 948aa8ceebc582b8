"""A batch: a dict of what the model takes. All else about it is an attribute, computed when asked for."""

import itertools
from typing import TYPE_CHECKING, Any, Self

from tokenloom.arrays import Ints
from tokenloom.batch import slicing
from tokenloom.batch.segments import Segment, list_segments
from tokenloom.batch.tensors import moved
from tokenloom.batch.unpacked import Unpacked
from tokenloom.errors import TokenloomError
from tokenloom.order.stream import EMPTY, Rows

if TYPE_CHECKING:
    from tokenloom.batch.builder import BatchBuilder, StepPlan

_KNOWN = ("soft", "teacher_logits", "score")
_ANSWERS = {"targets", "shift_labels", "labels", "num_items_in_batch", "target", "row_present", *_KNOWN}
_ANSWERS |= {f"{name}_present" for name in _KNOWN}
# Slots, which spare each batch a dict of its own.
_PLACE = ("step", "_maker", "_chunk", "_start", "_stop", "_unpacked")
_KEPT = ("epoch", "num_targets", "lengths", "sources")


class Batch(dict[str, Any]):
    __slots__ = ("__dict__", "__weakref__", *_PLACE)

    step: int
    _maker: "BatchBuilder | None"
    _chunk: "StepPlan"
    _start: int
    _stop: int
    _unpacked: Unpacked | None
    """In the format `padded`, where its rows lie among rows _start:_stop."""
    _kept: dict[str, Any]

    def _source(self, what: str) -> "BatchBuilder":
        if self._maker is None:
            raise TokenloomError(f"A pickled batch has no {what}. Ask loader[{self.step}] for it.")
        return self._maker

    @property
    def _rows(self) -> Rows:
        return self._chunk.own[self._start : self._stop]

    @property
    def inputs(self) -> dict[str, Any]:
        """The part that goes to the model: all but what its output is compared with."""
        return {
            key: value
            for key, value in self.items()
            if key.removeprefix("chosen_").removeprefix("rejected_") not in _ANSWERS
        }

    @property
    def epoch(self) -> int:
        return int(self._kept["epoch"]) if self._maker is None else self._maker.epoch_in(self._chunk, self.step)

    @property
    def num_targets(self) -> int:
        """Positions that carry loss in this step, on all ranks."""
        if self._maker is None:
            return int(self._kept["num_targets"])
        return self._chunk.targets[self.step - self._chunk.steps.first]

    @property
    def num_bytes(self) -> int:
        """Bytes of text under those targets: of the whole step, also in a micro-batch. Reads the rows of all ranks."""
        return self._source("num_bytes").count_bytes(self._chunk, self.step)

    @property
    def row_bytes(self) -> Ints:
        """Bytes of text under the targets of each of these rows."""
        return self._source("row_bytes").row_bytes(self._rows, self._unpacked)

    @property
    def lengths(self) -> Ints:
        """The inputs in each row, without padding."""
        if self._maker is None:
            return self._kept["lengths"]
        return (self._rows.length if self._unpacked is None else self._unpacked.lengths).copy()

    @property
    def sources(self) -> list[str | None]:
        """The name of each row's source, or None for an empty row."""
        if self._maker is None:
            return list(self._kept["sources"])
        names, rows = self._maker.members.run.names, self._rows
        sources = rows.source if self._unpacked is None else rows.source[self._unpacked.rows]
        return [None if source == EMPTY else names[source] for source in sources.tolist()]

    @property
    def segments(self) -> list[Segment]:
        return list_segments(self._source("segments").members.all, self._rows, self._unpacked)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Moves the arrays to a torch device, in place."""
        self.update(moved(self, device, non_blocking))
        return self

    def split(self, parts: int) -> "list[Batch]":
        """Micro-batches, with any changes made to the batch: of consecutive rows, or in `padded` of like lengths.

        Each keeps `num_items_in_batch`, so their losses add up to the batch's.
        """
        maker, rows = self._source("split"), len(self.lengths)
        if not hasattr(parts, "__index__") or not 1 <= parts <= rows:
            raise TokenloomError(f"A batch of {rows} rows splits into 1 to {rows} parts (got {parts!r}).")
        if maker.presentation.format != "flat":
            slicing.require_rows(self, rows)
        micros = [self.__copy__() for _ in range(parts)]
        if self._unpacked is None:
            self._split_in_order(maker, micros, rows)
        else:
            for micro, taken in zip(micros, self._unpacked.divide(len(micros)), strict=True):
                micro._unpacked = self._unpacked[taken]
                micro.update(slicing.padded_part(self, rows, taken, self._unpacked.width, micro._unpacked.width))
        if maker.presentation.labels == "aligned" and parts > 1:
            for micro in micros:
                micro.pop("labels", None)
        return micros

    def _split_in_order(self, maker: "BatchBuilder", micros: "list[Batch]", rows: int) -> None:
        edges = [-(-rows * part // len(micros)) for part in range(len(micros) + 1)]
        cuts = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        for micro, cut in zip(micros, cuts, strict=True):
            micro._start, micro._stop = self._start + cut.start, self._start + cut.stop
        if maker.presentation.format == "flat":
            for micro in micros:
                micro.clear()
                micro.update(maker.part(self._chunk, self.step, micro._start, micro._stop))
            slicing.flat_parts(self, [*micros], cuts, [not micro.lengths.any() for micro in micros])
            return
        for micro, cut in zip(micros, cuts, strict=True):
            micro.update({key: slicing.rows_of(value, rows, cut) for key, value in self.items()})
            if maker.formatter.has_row_bounds and (width := slicing.width_of(self)):
                bounds = maker.formatter.row_bounds(self._chunk.located, micro._start, micro._stop, width)
                micro.update({key: slicing.like(self[key], value) for key, value in bounds.items() if key in self})

    def __copy__(self) -> "Batch":
        other = Batch(self)
        vars(other).update(vars(self))
        for name in _PLACE:
            if hasattr(self, name):
                setattr(other, name, getattr(self, name))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        if not hasattr(self, "_maker"):  # trainers make these, as type(batch)(items)
            return Batch, (dict(self),)
        kept = {name: getattr(self, name) for name in _KEPT}
        return Batch, (dict(self),), ({"_kept": kept}, {"step": self.step, "_maker": None})
