"""A batch: a dict of what the model takes. All else about it is an attribute, computed when asked for."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch import regroup, slicing, token_budget
from tokenloom.batch.columns import Columns
from tokenloom.batch.edits import Edits, divide_bounds
from tokenloom.batch.place import BatchPlace
from tokenloom.batch.segments import Segment, list_segments
from tokenloom.batch.shape import BatchShape
from tokenloom.batch.tensors import moved
from tokenloom.errors import TokenloomError
from tokenloom.order.permutations import draw
from tokenloom.order.seeds import row_seeds
from tokenloom.order.stream import EMPTY

# The attributes that a pickled batch keeps.
_KEPT = ("epoch", "num_targets", "lengths", "sources", "source_ids", "seeds")


class Batch(dict[str, Any]):
    """One rank's part of one step, or a micro-batch of that."""

    # Slots spare each batch a dict of its own.
    __slots__ = ("__dict__", "__weakref__", "place", "step")

    step: int
    place: BatchPlace | None
    """None in a batch that has been unpickled."""
    edits: Edits | None = None
    """Set where the loader has a `transform`."""
    _is_part = False
    """Whether it is one of several micro-batches."""
    _kept: dict[str, Any]

    def _require_place(self, what: str) -> BatchPlace:
        if self.place is None:
            raise TokenloomError(f"A pickled batch has no {what}. Ask loader[{self.step}] for it.")
        return self.place

    def _require_stored_targets(self, what: str) -> BatchPlace:
        place = self._require_place(what)
        if self.edits is not None and self.edits.has_other_targets:
            raise TokenloomError(
                f"Step {self.step:,}: {what} counts the text under the recipe's targets, and the transform has added "
                "or removed some. Measure bits per byte with a loader without it."
            )
        return place

    @property
    def _answers(self) -> frozenset[str]:
        if hasattr(self, "_kept"):
            return self._kept["answers"]
        if not hasattr(self, "place"):  # rebuilt as type(batch)(items), as frameworks do to move it to a device
            return frozenset(BatchShape.answers_of_all_shapes)
        return self._require_place("inputs").builder.shape.answers

    @property
    def inputs(self) -> dict[str, Any]:
        """The model's arguments: every key but those that its output is compared with."""
        answers = self._answers
        return {key: value for key, value in self.items() if key not in answers}

    @property
    def epoch(self) -> int:
        if self.place is None:
            return int(self._kept["epoch"])
        return self.place.builder.epoch_in(self.place.plan, self.step)

    @property
    def num_targets(self) -> int:
        """Positions that carry loss in this step, on all ranks."""
        if self.place is None:
            return int(self._kept["num_targets"])
        if self.edits is not None:
            return self.edits.num_targets
        return self.place.plan.targets[self.step - self.place.plan.steps.first]

    @property
    def num_bytes(self) -> int:
        """Bytes of text under those targets: of the whole step, also in a micro-batch. Reads the rows of all ranks."""
        place = self._require_stored_targets("num_bytes")
        return int(place.builder.text_bytes(place.plan.rows_of(self.step), self.step).sum())

    @property
    def row_bytes(self) -> Ints:
        """Bytes of text under the targets of each of these rows."""
        place = self._require_stored_targets("row_bytes")
        return place.builder.text_bytes(place.rows, self.step, place.unpacked)

    @property
    def lengths(self) -> Ints:
        """The inputs in each row, without padding."""
        if (place := self.place) is None:
            return self._kept["lengths"]
        return (place.rows.length if place.unpacked is None else place.unpacked.lengths).copy()

    @property
    def sources(self) -> list[str | None]:
        """The name of each row's source, or None for an empty row."""
        if (place := self.place) is None:
            return list(self._kept["sources"])
        names = place.builder.shape.run.names
        numbers = place.rows.source if place.unpacked is None else place.rows.source[place.unpacked.rows]
        return [None if number == EMPTY else names[number] for number in numbers.tolist()]

    @property
    def source_ids(self) -> Ints:
        """The place of each row's source in `loader.source_names`, or -1 for an empty row."""
        if (place := self.place) is None:
            return self._kept["source_ids"]
        ids = place.plan.source_ids[place.plan.own.source[place.start : place.stop]]
        return ids if place.unpacked is None else ids[place.unpacked.rows]

    @property
    def seeds(self) -> Ints:
        """A random number below 2**63 for each row, the same on any rank and in any micro-batch. An empty row has 0."""
        if (place := self.place) is None:
            return self._kept["seeds"]
        seeds = row_seeds(place.builder.shape.run.layouts, place.rows)
        if (repeats := place.builder.assignment.repeats) > 1:  # or all samples for one prompt would be the same
            nth = np.arange(place.start, place.stop) % repeats
            seeds = np.where((nth == 0) | (seeds == 0), seeds, draw(seeds, 0, nth))
        if place.unpacked is None:
            return seeds
        # The first document of a packed row has the row's seed. The others draw from it, by where they start.
        seeds = seeds[place.unpacked.rows]
        starts = place.unpacked.places
        return np.where(starts == 0, seeds, draw(seeds, 0, starts))

    @property
    def segments(self) -> list[Segment]:
        place = self._require_place("segments")
        return list_segments(place.builder.shape.sources, place.segments())

    @property
    def blanked(self) -> Array:
        """For each of `segments`, whether a phase's `exclude` has blanked it."""
        place = self._require_place("blanked")
        marks = place.builder.blank_marks(place.rows, self.step, place.unpacked)
        return np.zeros(len(place.segments()), bool) if marks is None else marks.is_blank

    @property
    def columns(self) -> Mapping[str, Any]:
        """The columns of `keep`, with an entry for each of `segments`. One for each token lines up with the targets."""
        if (place := self.place) is None:
            return self._kept["columns"]
        return Columns(place.builder.shape.columns.types, lambda name: place.column(name, self, self.step))

    def spread(self, values: Any, missing: float | None = None) -> Any:
        """Turns one value for each of `segments` into one for each position, with 0 in the padding.

        `missing` stands in for None and NaN, which are refused without it.
        """
        return self._require_place("spread").spread(values, missing, self)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """Moves the arrays to a torch device, in place."""
        self.update(moved(self, device, non_blocking))
        return self

    def split(self, parts: int | None = None, *, max_tokens: int | None = None) -> "list[Batch]":
        """Micro-batches, with any changes made to the batch. Each keeps `num_items_in_batch`, so their losses add up.

        `parts` gives that many: of consecutive rows, or in `padded` of like lengths. `max_tokens` gives as few as have
        at most that many positions each, padding included, and as many on every rank.
        """
        place = self._require_place("split")
        if (parts is None) == (max_tokens is None):
            raise TokenloomError("split takes a number of parts or max_tokens: split(4), or split(max_tokens=8192).")
        if place.builder.presentation.format != "flat":
            slicing.require_rows(self, place.builder.shape, len(self.lengths))
        micros = self._split_by_count(place, parts) if max_tokens is None else self._split_by_size(place, max_tokens)
        if len(micros) > 1:
            for micro in micros:
                micro._is_part = True
                if place.builder.presentation.labels == "aligned":
                    micro.pop("labels", None)
        return micros

    def _split_by_count(self, place: BatchPlace, parts: Any) -> "list[Batch]":
        rows = len(self.lengths)
        if not hasattr(parts, "__index__") or not 1 <= parts <= rows:
            raise TokenloomError(f"A batch of {rows} rows splits into 1 to {rows} parts (got {parts!r}).")
        if place.unpacked is None:
            return self._split_in_order(place, [-(-rows * part // int(parts)) for part in range(parts + 1)])
        micros = [self.__copy__() for _ in range(parts)]
        for micro, taken in zip(micros, place.unpacked.divide(len(micros)), strict=True):
            unpacked = place.unpacked[taken]
            micro.place = replace(place, unpacked=unpacked)
            micro.update(slicing.padded_part(self, rows, taken, place.unpacked.width, unpacked.width))
        return micros

    def _split_by_size(self, place: BatchPlace, max_tokens: int) -> "list[Batch]":
        builder = place.builder
        if not hasattr(max_tokens, "__index__") or max_tokens < 1:
            raise TokenloomError(f"max_tokens is a whole number from 1 (got {max_tokens!r}).")
        if not builder.shape.sides:
            raise TokenloomError(
                "max_tokens counts the positions of input_ids, and these batches have none. Give a number of parts, "
                "as in split(4)."
            )
        if self._is_part and builder.assignment.world_size > 1:
            raise TokenloomError(
                "split(max_tokens=) gives every rank as many micro-batches, which it can work out only for a whole "
                "batch. Call it on the batch, not on a micro-batch."
            )
        groups = token_budget.group_rows(place, self.step, int(max_tokens))
        if builder.presentation.format == "flat":
            return self._split_in_order(place, [0, *itertools.accumulate(map(len, groups))])
        regroup.require_bare_padding(self, place)
        micros = [self.__copy__() for _ in groups]
        for micro, taken in zip(micros, groups, strict=True):
            values, micro.place = regroup.part_of(self, place, taken)
            micro.update(values)
        return micros

    def _split_in_order(self, place: BatchPlace, edges: list[int]) -> "list[Batch]":
        """Micro-batches of the rows between these edges."""
        builder = place.builder
        is_flat = builder.presentation.format == "flat"
        rows = edges[-1]
        cuts = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        micros = [self.__copy__() for _ in cuts]
        for micro, cut in zip(micros, cuts, strict=True):
            micro.place = own = BatchPlace(builder, place.plan, place.start + cut.start, place.start + cut.stop, None)
            if is_flat:
                micro.clear()
                micro.update(builder.part(own.plan, self.step, own.start, own.stop))
                continue
            micro.update({key: slicing.rows_of(value, rows, cut) for key, value in self.items()})
            if width := slicing.width_of(self, builder.shape):
                bounds = builder.formatter.row_bounds(own.plan, own.start, own.stop, width)
                micro.update({key: slicing.like(self[key], value) for key, value in bounds.items() if key in self})
        if is_flat:
            empty = [not micro.lengths.any() for micro in micros]
            slicing.flat_parts(self, builder.shape.sides, [*micros], cuts, empty)
        if self.edits is not None and self.edits.has_other_bounds:
            # In `flat`, a part of empty rows has a position that the batch lacks.
            filled = [micro for micro in micros if not is_flat or micro.lengths.any()]
            divide_bounds(self, builder.shape.sides, filled)
        return micros

    def __copy__(self) -> "Batch":
        other = Batch(self)
        vars(other).update(vars(self))
        if hasattr(self, "place"):
            other.step = self.step
            other.place = self.place
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        if not hasattr(self, "place"):  # trainers make these, as type(batch)(items)
            return Batch, (dict(self),), {"_kept": {"answers": self._answers}}
        kept = {name: getattr(self, name) for name in _KEPT} | {"answers": self._answers, "columns": dict(self.columns)}
        return Batch, (dict(self),), ({"_kept": kept}, {"step": self.step, "place": None})
