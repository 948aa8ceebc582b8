"""The batch shape of `kind: choices`: a state, a question and padded choices in each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.shape import BatchShape, Formatter, Presentation
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.unpacked import Unpacked
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.errors import TokenloomError
from tokenloom.kinds.choices.dropout import ChoiceOptions, kept_choices
from tokenloom.kinds.choices.keys import ChoiceRunKeys
from tokenloom.kinds.choices.rows import ChoiceReader, ChoiceRows
from tokenloom.kinds.choices.tables.ids import padded
from tokenloom.kinds.choices.tables.source import ChoiceTables, Table
from tokenloom.order.run import Run
from tokenloom.order.stream import EMPTY, Rows
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.vocabulary import Vocabulary

# What a row may have besides its answer. Each has a `_present` mask in the batch.
_SUPERVISION = ("soft", "teacher_logits", "score")
MASKED = -1e4
"""The logit of an absent choice: no share of any softmax, and finite in fp16."""


@dataclass(frozen=True)
class _Part:
    """Rows of one source and shard, and their places in the batch."""

    source: int
    places: Ints
    rows: ChoiceRows


class ChoiceShape(BatchShape, Formatter):
    """Builds batches of choices. Widths fit the step's rows on all ranks before dropout, so ranks agree on them."""

    answers = frozenset(
        {"target", "row_present", LOSS_WEIGHTS, "num_items_in_batch"}
        | {*_SUPERVISION, *(f"{name}_present" for name in _SUPERVISION)}
    )
    rows_key = "row_present"

    def __init__(self, run: Run, sources: list[RunSource], vocabulary: Vocabulary | None) -> None:
        super().__init__(run, sources, vocabulary)
        self._fixed_width = ChoiceRunKeys.read(run.recipe).fixed_width
        self._dropout = [cast(ChoiceOptions, source.options).dropout for source in sources]
        self.readers = [
            ChoiceReader(cast(ChoiceTables, source.tables), cast(DocumentIndex, source.index)) for source in sources
        ]
        first = self.readers[0]
        for other in self.readers:
            if (other.texts, other.numbers) != (first.texts, first.numbers):
                states = [[*reader.texts, *reader.numbers.items()] for reader in (first, other)]
                raise TokenloomError(
                    f'Sources "{first.tables.name}" and "{other.tables.name}" have different states ({states[0]} and '
                    f"{states[1]}), and cannot share a batch. Give them the same parts, types and shapes."
                )
        counts = [reader.tables.folder.manifest.counts for reader in self.readers]
        self._supervision = [key for key in _SUPERVISION if any(f"with_{key}" in c for c in counts)]

    def classes(self) -> dict[str, list[str]]:
        return {reader.tables.name: reader.tables.named(reader.classes) for reader in self.readers}

    def drops_classes(self) -> bool:
        return any(self._dropout)

    def formatter(self, presentation: Presentation) -> Formatter:
        if presentation.format != "shifted":
            raise TokenloomError(
                f'format="{presentation.format}" is for rows of tokens. Leave it out for kind: choices.'
            )
        return self

    def write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], None]:
        is_whole = stop - start == plan.steps.batch_size and plan.own is plan.steps.rows
        arrays = self._arrays(plan.own[start:stop], None if is_whole else plan.rows_of(step))
        if self.weights is not None:
            arrays[LOSS_WEIGHTS] = self.weights.of_whole_rows(plan, start, stop)
            arrays["num_items_in_batch"] = plan.items[step - plan.steps.first]
        return arrays, None

    def text_bytes(self, rows: Rows, unpacked: Unpacked | None = None) -> Ints:
        raise TokenloomError("num_bytes and row_bytes count the text under targets, and choices have none.")

    def parts(self, rows: Rows) -> Iterator[_Part]:
        """Reads rows, grouped by source and shard."""
        for source_id, at in groups(rows.source):
            if source_id != EMPTY:
                places = np.arange(len(rows))[at]
                for inside, found in self.readers[source_id].read(rows.row[at]):
                    yield _Part(source_id, places[inside], found)

    def _widths(self, parts: list[_Part]) -> dict[str, int]:
        """The padded sizes: the number of choices, and the tokens of a question, a choice and each state text."""
        widths = dict.fromkeys(("choices", "question", "choice", *self.readers[0].texts), 1)
        needed: list[tuple[str, int]] = []
        for reader in self.readers if self._fixed_width else ():
            tables = reader.tables
            limits = reader.tables.given_limits
            needed += [("choices", tables.most_choices), ("question", limits.question or tables.questions.longest)]
            needed += [("choice", limits.choice or tables.choices.longest)]
            needed += [(name, limits.state or tables.longest_state) for name in reader.texts]
        for part in parts:
            reader = self.readers[part.source]
            rows = part.rows
            needed += [("choices", rows.choices.shape[1])]
            needed += [("question", _lengths(reader.tables.questions, rows.question).max())]
            needed += [("choice", _lengths(reader.tables.choices, rows.choices).max())]
            needed += [(name, rows.arrays[f"{name}_ids"].shape[1]) for name in reader.texts]
        for name, width in needed:
            widths[name] = max(widths[name], int(width))
        return widths

    def _arrays(self, rows: Rows, whole: Rows | None) -> dict[str, Any]:
        """Builds a batch's arrays. `whole` is the step's rows on all ranks, if `rows` are only some of them."""
        # 1. Read the rows, and allocate padded arrays.
        parts = list(self.parts(rows))
        widths = self._widths(parts if whole is None or self._fixed_width else list(self.parts(whole)))
        size = len(rows)
        count = widths["choices"]
        first = self.readers[0]
        batch: dict[str, Array] = {}
        for name in first.texts:
            batch[f"{name}_ids"] = np.zeros((size, widths[name]), np.int64)
            batch[f"{name}_mask"] = np.zeros((size, widths[name]), bool)
        batch |= {name: np.zeros((size, *shape), dtype) for name, (dtype, shape) in first.numbers.items()}
        batch["target"] = np.full(size, IGNORE)
        for name in _SUPERVISION:
            batch[name] = np.zeros(size if name == "score" else (size, count), np.float32)
            batch[f"{name}_present"] = np.zeros(size, bool)
        questions = np.zeros(size, np.int64)
        choices = np.zeros((size, count), np.int64)
        # 2. Copy each shard's rows to their places.
        for part in parts:
            questions[part.places] = part.rows.question
            choices[part.places, : part.rows.choices.shape[1]] = part.rows.choices
            for name, values in part.rows.arrays.items():
                place: tuple[Any, ...] = (part.places, *map(slice, values.shape[1:]))
                batch[name][place] = values

        # 3. Drop choices, renormalise the soft labels and mask the teacher's logits.
        present = self._apply_dropout(rows, choices > 0, batch)
        choices = np.where(present, choices, 0)
        if "soft" in self._supervision:
            soft = batch["soft"] * present
            batch["soft"] = soft / np.maximum(soft.sum(axis=1, keepdims=True), np.float32(1e-30))
        batch["teacher_logits"] = np.where(present, np.maximum(batch["teacher_logits"], MASKED), np.float32(MASKED))
        for name in set(_SUPERVISION).difference(self._supervision):
            del batch[name], batch[f"{name}_present"]
        # 4. Look the questions and choices up in their tables.
        texts = self._table_rows("question", questions, rows, widths)
        texts |= self._table_rows("choice", choices, rows, widths)
        return texts | {"choice_present": present} | batch | {"row_present": rows.source != EMPTY}

    def _apply_dropout(self, rows: Rows, present: Array, batch: dict[str, Array]) -> Array:
        """Clears the dropped choices in the mask `present`, and returns it."""
        for source_id, at in groups(rows.source):
            if source_id != EMPTY and (probability := self._dropout[source_id]):
                # Never dropped: the answer and the top soft label, or without either the teacher's top choice.
                target = batch["target"][at]
                soft = batch["soft"][at]
                protected = (np.arange(present.shape[1]) == target[:, None]) | (soft > 0) & _is_top(soft)
                alone = ~protected.any(axis=1) & batch["teacher_logits_present"][at]
                protected |= alone[:, None] & _is_top(np.where(present[at], batch["teacher_logits"][at], -np.inf))
                key = self.sources[source_id].layout.setting.key("choice dropout")
                present[at] = kept_choices(present[at], protected, probability, key, rows.passes[at], rows.row[at])
        return present

    def _table_rows(self, name: str, entries: Ints, rows: Rows, widths: dict[str, int]) -> dict[str, Array]:
        """Gathers table entries as padded ids or encoder outputs. Empty rows take the first source's entry 0."""
        result: dict[str, Array] = {}
        for source_id, at in groups(np.maximum(rows.source, 0)):
            tables = self.readers[source_id].tables
            table = tables.questions if name == "question" else tables.choices
            own = entries[at]
            found = {} if table.pooled is None else {"pooled": table.pooled.take(own, axis=0)}
            if table.pooled is None or table.states is not None:
                values = table.ids if table.states is None else table.states
                values, found["mask"] = padded(values, table.edges[own], _lengths(table, own), widths[name])
                found = ({"ids": values.astype(np.int64)} if table.states is None else {"states": values}) | found
            for key, values in found.items():
                if isinstance(at, slice):
                    result[f"{name}_{key}"] = values
                else:
                    shape = (len(entries), *values.shape[1:])
                    result.setdefault(f"{name}_{key}", np.empty(shape, values.dtype))[at] = values
        return result


def _lengths(table: Table, entries: Ints) -> Ints:
    return table.edges[entries + 1] - table.edges[entries]


def _is_top(values: Array) -> Array:
    return values == values.max(axis=1, keepdims=True)
