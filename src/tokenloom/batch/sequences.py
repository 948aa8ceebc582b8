"""The batch shape of token sequences, in each of the formats."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

from tokenloom.arrays import Ints
from tokenloom.batch import fill, padding
from tokenloom.batch.block_prefetch import BlockPrefetcher
from tokenloom.batch.remote import RemoteReader
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.shape import BatchShape, Formatter, PlanAhead, Presentation
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.text_bytes import TextBytes
from tokenloom.batch.tokens import FLAT, Located, TokenReader
from tokenloom.batch.unpacked import Unpacked
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError
from tokenloom.order.run import Run
from tokenloom.order.stream import Rows
from tokenloom.store.vocabulary import Vocabulary


class Sequences(BatchShape):
    """Each row is one sequence of inputs, with a target for each."""

    sides: ClassVar[tuple[str, ...]] = ("",)
    answers = frozenset({"targets", "shift_labels", "labels", "num_items_in_batch", LOSS_WEIGHTS})
    rows_key = "input_ids"

    def __init__(self, run: Run, sources: list[RunSource], vocabulary: Vocabulary | None) -> None:
        super().__init__(run, sources, vocabulary)
        self.isolated = any(source.layout.isolated for source in sources)
        self.objectives = [source.objective for source in sources if source.objective is not None]
        self.reader = (
            RemoteReader(sources) if any(source.fetches_blocks for source in sources) else TokenReader(sources)
        )

    def formatter(self, presentation: Presentation) -> Formatter:
        return SequenceFormatter(self, presentation)

    def locate(self, rows: Rows) -> Located:
        return self.reader.locate(rows)

    def block_prefetcher(self, plan_ahead: PlanAhead, room: int) -> BlockPrefetcher | None:
        if not isinstance(self.reader, RemoteReader):
            return None
        return BlockPrefetcher(self.run, self.reader, plan_ahead, room)

    def text_bytes(self, rows: Rows, unpacked: Unpacked | None = None) -> Ints:
        return self._text_bytes.of_rows(rows, unpacked)

    def bytes_between(self, source_id: int, starts: Ints, stops: Ints) -> Ints:
        """The bytes of text under the targets in each range of a source's positions."""
        return self._text_bytes.between(source_id, starts, stops)

    @functools.cached_property
    def _text_bytes(self) -> TextBytes:
        for objective in self.objectives:
            if not objective.keeps_targets:
                raise TokenloomError(
                    f"num_bytes and row_bytes count the text that is predicted in order, and objective: "
                    f"{objective.name} predicts other targets. Divide the loss by num_targets."
                )
        if self.vocabulary is None or not self.vocabulary.has_tokenizer:
            raise TokenloomError("num_bytes needs a tokenizer, and this recipe has none. Set tokenizer.")
        return TextBytes(self.sources, self.reader, self.vocabulary.token_bytes())


class SequenceFormatter(Formatter):
    """Names the arrays that the fill kernel writes, and adds the format's other keys."""

    def __init__(self, shape: Sequences, presentation: Presentation) -> None:
        self._reader = shape.reader
        self._format = presentation.format
        self._labels = presentation.labels
        self._predicts_next = all(objective.predicts_next for objective in shape.objectives)
        if self._labels == "shifted" and not self._predicts_next:
            self._labels = "aligned"
        self._weights = shape.weights
        if self._weights is not None and not presentation.applies_weights:
            self._labels = "none"
        self._pad_id = presentation.pad_id
        self._masked = self._format == "padded"
        self._has_row_bounds = self._format == "hf" and shape.isolated and presentation.bounds
        if self._format != "shifted":
            self._extra = fill.LABELS
        else:
            self._extra = fill.SEGMENTS if shape.isolated else fill.NOTHING

    def write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], Unpacked | None]:
        at = step - plan.steps.first
        located = plan.located
        if self._masked:
            rows, edges = self._unpack(located.pieces, located.edges[start : stop + 1])
            arrays = self._arrays(replace(located, edges=edges), 0, len(edges) - 1, rows.width, plan.items[at])
        else:
            rows = None
            arrays = self._arrays(located, start, stop, plan.widths[at], plan.items[at])
        if self._weights is not None:
            targets = arrays["targets" if self._format == "shifted" else "shift_labels"]
            arrays[LOSS_WEIGHTS] = self._weights.of_batch(plan, start, stop, targets, rows)
            arrays["num_items_in_batch"] = plan.items[at]
        return arrays, rows

    def row_bounds(self, plan: StepPlan, start: int, stop: int, width: int) -> dict[str, Any]:
        return self._bounds(plan.located, start, stop, width) if self._has_row_bounds else {}

    def _unpack(self, pieces: Ints, edges: Ints) -> tuple[Unpacked, Ints]:
        return Unpacked.of_documents(pieces, edges, self._reader.align)

    def _bounds(self, located: Located, start: int, stop: int, width: int) -> dict[str, Any]:
        return padding.row_bounds(located.pieces, located.edges, start, stop, width)

    def _arrays(self, located: Located, start: int, stop: int, width: int, items: float) -> dict[str, Any]:
        """Rows start:stop as views of one array, which is not written again while the caller holds any of them."""
        result = self._reader.fill(located, start, stop, FLAT if self._format == "flat" else width, self._extra)
        if self._extra != fill.LABELS:
            arrays = {"input_ids": result[0], "targets": result[1], "position_ids": result[2]}
            if self._extra == fill.SEGMENTS:
                arrays["segment_ids"] = result[3]
            return arrays
        values = {
            "input_ids": result[0],
            "shift_labels": result[1],
            "labels": result[3],
            "attention_mask" if self._masked else "position_ids": result[2],
            "use_cache": False,
            "num_items_in_batch": items,
        }
        if not self._predicts_next:  # an encoder has no cache
            del values["use_cache"]
        if self._labels == "aligned":
            result[3] = result[1]
        elif self._labels == "none":
            del values["labels"]
        pieces = located.pieces
        edges = located.edges
        if self._format == "flat":
            return values | padding.flat_bounds(pieces[edges[start] : edges[stop]], result.shape[2])
        if self._pad_id or self._masked:
            padding.pad(result, pieces, edges, start, self._pad_id, self._masked)
        return values | padding.row_bounds(pieces, edges, start, stop, width) if self._has_row_bounds else values
