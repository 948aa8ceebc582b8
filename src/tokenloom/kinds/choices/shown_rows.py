"""Decodes a batch of `kind: choices` for display. Texts are as the model gets them, and are not escaped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tokenloom.arrays import Array
from tokenloom.batch.batch import Batch
from tokenloom.batch.weights import LOSS_WEIGHTS
from tokenloom.kinds.choices.shape import ChoiceShape
from tokenloom.kinds.choices.tables.source import ChoiceTables
from tokenloom.kinds.display import Line, RowDetail
from tokenloom.tokenizer import Tokenizer

_MOST_CHOICES = 12
_MOST_NUMBERS = 8


@dataclass(frozen=True)
class ShownChoice:
    """One choice of a row, with its answer flag, soft label and teacher logit."""

    text: str
    answer: bool
    dropped: bool
    soft: float | None
    """As in the batch, so after dropout."""
    teacher_logit: float | None

    def as_line(self, number: int) -> Line:
        known = (("soft", self.soft), ("logit", self.teacher_logit))
        notes = ", ".join(f"{name} {value:.3g}" for name, value in known if value is not None)
        label = f"{number:>2} ({notes})" if notes else f"{number:>2}"
        if self.answer:
            return Line(f"* {label}", self.text, "target")
        return Line(f"x {label}", self.text, "dropped") if self.dropped else Line(f"  {label}", self.text)


@dataclass(frozen=True)
class ShownChoices(RowDetail):
    """One row as the model gets it."""

    state: dict[str, Any]
    """Each part: a text, or nested lists of numbers."""
    question: str
    choices: list[ShownChoice]
    score: float | None
    weight: float | None
    """None where the recipe has no weights."""

    @property
    def summary(self) -> str:
        return "1 choice" if len(self.choices) == 1 else f"{len(self.choices):,} choices"

    def lines(self, full: bool) -> Iterator[Line]:
        for name, value in self.state.items():
            yield Line(f"{name}:", value if isinstance(value, str) else _numbers(np.array(value), full))
        if self.question:
            yield Line("question:", self.question)
        best_first = sorted(enumerate(self.choices), key=lambda item: (not item[1].answer, -(item[1].soft or 0)))
        shown = sorted(best_first[: None if full else _MOST_CHOICES], key=lambda item: item[0])
        for number, choice in shown:
            yield choice.as_line(number)
        if more := len(self.choices) - len(shown):
            yield Line("...", f"and {more:,} more, which --full prints")
        if self.score is not None:
            yield Line("score:", f"{self.score:.6g}")
        if self.weight is not None:
            yield Line("weight:", f"{self.weight:.4g}")


def _numbers(array: Array, full: bool) -> str:
    words = [f"{number:.6g}" for number in array.reshape(-1)[: None if full else _MOST_NUMBERS].tolist()]
    if array.size > len(words):
        words.append("...")
    if array.ndim:
        words.append(f"(shape {array.shape})")
    return " ".join(words)


def shown_rows(batch: Batch, tokenizer: Tokenizer) -> Iterator[tuple[int, ShownChoices]]:
    """Each row that is not empty, with its place in the batch."""
    assert batch.place is not None
    shape = cast(ChoiceShape, batch.place.builder.shape)
    segments = {segment.row: segment for segment in batch.segments}
    texts: dict[tuple[int, str], list[str]] = {}

    def unwrapped(tables: ChoiceTables, ids: list[int]) -> str:
        return tokenizer.decode(ids[len(tables.wrap.before) : len(ids) - len(tables.wrap.after)])

    def text(source_id: int, name: str, entry: int) -> str:
        """A question or a choice as it was written, or decoded from its ids if a limit may have cut it."""
        tables = shape.readers[source_id].tables
        table = tables.questions if name == "question" else tables.choices
        ids = table.ids[table.edges[entry] : table.edges[entry + 1]].tolist()
        if len(ids) == tables.limits[name] and table.cut[0]:
            return unwrapped(tables, ids)
        if (source_id, name) not in texts:
            texts[source_id, name] = tables.texts(name)
        return texts[source_id, name][entry - 1]

    def known(name: str, row: int) -> Any:
        return batch[name][row].tolist() if name in batch and batch[f"{name}_present"][row] else None

    for part in shape.parts(batch.place.rows):
        reader = shape.readers[part.source]
        for at, row in enumerate(part.places.tolist()):
            state = {name: batch[name][row].tolist() for name in reader.numbers}
            for name in reader.texts:
                state[name] = unwrapped(reader.tables, batch[f"{name}_ids"][row][batch[f"{name}_mask"][row]].tolist())
            soft = known("soft", row)
            logits = known("teacher_logits", row)
            choices = []
            for number, entry in enumerate(filter(None, part.rows.choices[at].tolist())):
                answer = int(batch["target"][row]) == number
                kept = bool(batch["choice_present"][row, number])
                numbers = (values[number] if values and kept else None for values in (soft, logits))
                choices.append(ShownChoice(text(part.source, "choice", entry), answer, not kept, *numbers))
            question = text(part.source, "question", int(part.rows.question[at]))
            segment = segments[row]
            score = known("score", row)
            weight = float(batch[LOSS_WEIGHTS][row]) if LOSS_WEIGHTS in batch else None
            origin = segment.file, segment.line, segment.document
            yield row, ShownChoices(*origin, state, question, choices, score, weight)
