"""Batches of kind: choices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tokenloom.arrays import Array, Ints, groups
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.shape import BatchShape, Formatter, Presentation
from tokenloom.batch.step_plan import StepPlan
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

_KNOWN = ("soft", "teacher_logits", "score")
MASKED = -1e4
"""The logit of an absent choice: no share of any softmax, and finite in fp16."""


@dataclass(frozen=True)
class _Part:
    """Rows of one source and shard, and their places in the batch."""

    source: int
    places: Ints
    rows: ChoiceRows


class ChoiceShape(BatchShape, Formatter):
    """A batch is as wide as the step's rows on all ranks need before dropout, so ranks agree on its shapes."""

    answers = frozenset({"target", "row_present", *_KNOWN, *(f"{name}_present" for name in _KNOWN)})
    rows_key = "row_present"

    def __init__(self, run: Run, sources: list[RunSource], vocabulary: Vocabulary | None) -> None:
        super().__init__(run, sources, vocabulary)
        self._fixed = ChoiceRunKeys.read(run.recipe).fixed_width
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
        self._known = [key for key in _KNOWN if any(f"with_{key}" in c for c in counts)]

    def formatter(self, presentation: Presentation) -> Formatter:
        if presentation.format != "shifted":
            raise TokenloomError(
                f'format="{presentation.format}" is for rows of tokens. Leave it out for kind: choices.'
            )
        return self

    def write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], None]:
        is_whole = stop - start == plan.steps.batch_size and plan.own is plan.steps.rows
        return self._arrays(plan.own[start:stop], None if is_whole else plan.rows_of(step)), None

    def parts(self, rows: Rows) -> Iterator[_Part]:
        for source, at in groups(rows.source):
            if source != EMPTY:
                places = np.arange(len(rows))[at]
                for inside, found in self.readers[source].read(rows.row[at]):
                    yield _Part(source, places[inside], found)

    def _widths(self, parts: list[_Part]) -> dict[str, int]:
        widths = dict.fromkeys(("choices", "question", "choice", *self.readers[0].texts), 1)
        found: list[tuple[str, int]] = []
        for reader in self.readers if self._fixed else ():
            tables, limits = reader.tables, reader.tables.given_limits
            found += [("choices", tables.most_choices), ("question", limits.question or tables.questions.longest)]
            found += [("choice", limits.choice or tables.choices.longest)]
            found += [(name, limits.state or tables.longest_state) for name in reader.texts]
        for part in parts:
            reader, rows = self.readers[part.source], part.rows
            found += [("choices", rows.choices.shape[1])]
            found += [("question", _lengths(reader.tables.questions, rows.question).max())]
            found += [("choice", _lengths(reader.tables.choices, rows.choices).max())]
            found += [(name, rows.arrays[f"{name}_ids"].shape[1]) for name in reader.texts]
        for name, width in found:
            widths[name] = max(widths[name], int(width))
        return widths

    def _arrays(self, rows: Rows, whole: Rows | None) -> dict[str, Any]:
        """`whole` are the step's rows on all ranks, where these are only some of them."""
        parts = list(self.parts(rows))
        widths = self._widths(parts if whole is None or self._fixed else list(self.parts(whole)))
        size, count, first = len(rows), widths["choices"], self.readers[0]
        batch: dict[str, Array] = {}
        for name in first.texts:
            batch[f"{name}_ids"], batch[f"{name}_mask"] = (np.zeros((size, widths[name]), t) for t in (np.int64, bool))
        batch |= {name: np.zeros((size, *shape), dtype) for name, (dtype, shape) in first.numbers.items()}
        batch["target"] = np.full(size, IGNORE)
        for name in _KNOWN:
            batch[name] = np.zeros(size if name == "score" else (size, count), np.float32)
            batch[f"{name}_present"] = np.zeros(size, bool)
        questions, choices = np.zeros(size, np.int64), np.zeros((size, count), np.int64)
        for part in parts:
            questions[part.places] = part.rows.question
            choices[part.places, : part.rows.choices.shape[1]] = part.rows.choices
            for name, values in part.rows.arrays.items():
                place: tuple[Any, ...] = (part.places, *map(slice, values.shape[1:]))
                batch[name][place] = values

        present = self._kept(rows, choices > 0, batch)
        choices = np.where(present, choices, 0)
        if "soft" in self._known:
            soft = batch["soft"] * present
            batch["soft"] = soft / np.maximum(soft.sum(axis=1, keepdims=True), np.float32(1e-30))
        batch["teacher_logits"] = np.where(present, np.maximum(batch["teacher_logits"], MASKED), np.float32(MASKED))
        for name in set(_KNOWN).difference(self._known):
            del batch[name], batch[f"{name}_present"]
        texts = self._table_rows("question", questions, rows, widths) | self._table_rows(
            "choice", choices, rows, widths
        )
        return texts | {"choice_present": present} | batch | {"row_present": rows.source != EMPTY}

    def _kept(self, rows: Rows, present: Array, batch: dict[str, Array]) -> Array:
        for source, at in groups(rows.source):
            if source != EMPTY and (probability := self._dropout[source]):
                # What is known best is never dropped: the answer, the likeliest soft label, or else the teacher's.
                target, soft = batch["target"][at], batch["soft"][at]
                protected = (np.arange(present.shape[1]) == target[:, None]) | (soft > 0) & _is_top(soft)
                alone = ~protected.any(axis=1) & batch["teacher_logits_present"][at]
                protected |= alone[:, None] & _is_top(np.where(present[at], batch["teacher_logits"][at], -np.inf))
                key = self.sources[source].layout.setting.key("choice dropout")
                present[at] = kept_choices(present[at], protected, probability, key, rows.passes[at], rows.row[at])
        return present

    def _table_rows(self, name: str, entries: Ints, rows: Rows, widths: dict[str, int]) -> dict[str, Array]:
        """Ids, or what the encoder made of them. Empty rows take entry 0 of the first source."""
        result: dict[str, Array] = {}
        for source, at in groups(np.maximum(rows.source, 0)):
            tables = self.readers[source].tables
            table, own = tables.questions if name == "question" else tables.choices, entries[at]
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
