"""A batch: a dict of what the model takes. All else about it is an attribute, computed when asked for."""

import itertools
from typing import TYPE_CHECKING, Any

from tokenloom.arrays import Ints
from tokenloom.batch import slicing
from tokenloom.batch.segments import Segment, list_segments
from tokenloom.errors import TokenloomError
from tokenloom.order.stream import EMPTY, Rows

if TYPE_CHECKING:
    from tokenloom.batch.maker import Chunk, Maker

_KNOWN = ("soft", "teacher_logits", "score")
_ANSWERS = {"targets", "shift_labels", "labels", "num_items_in_batch", "target", "row_present", *_KNOWN}
_ANSWERS |= {f"{name}_present" for name in _KNOWN}
_PLACE = ("step", "_maker", "_chunk", "_start", "_stop")  # slots, which spare each batch a dict of its own
_KEPT = ("epoch", "num_targets", "lengths", "sources")


class Batch(dict[str, Any]):
    __slots__ = ("__dict__", "__weakref__", *_PLACE)

    step: int
    _maker: "Maker | None"
    _chunk: "Chunk"
    _start: int
    _stop: int
    _kept: dict[str, Any]

    def _source(self, what: str) -> "Maker":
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
        return self._source("row_bytes").row_bytes(self._rows)

    @property
    def lengths(self) -> Ints:
        """The inputs in each row, without padding."""
        lengths: Ints = self._kept["lengths"] if self._maker is None else self._rows.length.copy()
        return lengths

    @property
    def sources(self) -> list[str | None]:
        """The name of each row's source, or None for an empty row."""
        if self._maker is None:
            return list(self._kept["sources"])
        names = self._maker.members.run.names
        return [None if source == EMPTY else names[source] for source in self._rows.source.tolist()]

    @property
    def segments(self) -> list[Segment]:
        return list_segments(self._source("segments").members.all, self._rows)

    def split(self, parts: int) -> "list[Batch]":
        """Micro-batches of consecutive rows, with any changes made to the batch.

        Each keeps `num_items_in_batch`, so their losses add up to the batch's.
        """
        maker, rows = self._source("split"), self._stop - self._start
        if not hasattr(parts, "__index__") or not 1 <= parts <= rows:
            raise TokenloomError(f"A batch of {rows} rows splits into 1 to {rows} parts (got {parts!r}).")
        edges = [-(-rows * part // int(parts)) for part in range(parts + 1)]
        cuts = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        micros = [self.__copy__() for _ in cuts]
        for micro, cut in zip(micros, cuts, strict=True):
            micro._start, micro._stop = self._start + cut.start, self._start + cut.stop
        if maker.is_flat:
            for micro in micros:
                micro.clear()
                micro.update(maker.deliver(maker.part(self._chunk, self.step, micro._start, micro._stop)))
            slicing.flat_parts(self, [*micros], cuts, [not micro.lengths.any() for micro in micros])
        else:
            slicing.require_rows(self, rows)
            for micro, cut in zip(micros, cuts, strict=True):
                micro.update({key: slicing.rows_of(value, rows, cut) for key, value in self.items()})
        return micros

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
