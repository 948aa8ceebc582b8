"""What was in a batch of kind: choices. Texts are the user's own, as the model gets them, and are not escaped."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.batch.batch import Batch
from tokenloom.kinds.choices.tables.source import ChoiceTables
from tokenloom.loader import Loader


@dataclass(frozen=True)
class ShownChoice:
    text: str
    answer: bool
    dropped: bool
    soft: float | None
    """As in the batch, so after dropout."""
    teacher_logit: float | None


@dataclass(frozen=True)
class ShownChoices:
    file: str | None
    line: int | None
    document: int
    state: dict[str, Any]
    """Each part: a text, or nested lists of numbers."""
    question: str
    choices: list[ShownChoice]
    score: float | None


def show_choices(loader: Loader, batch: Batch) -> Iterator[tuple[int, ShownChoices]]:
    """Each row that is not empty, with its place in the batch."""
    formatter, tokenizer = loader._maker.choices, loader.tokenizer
    if formatter is None or tokenizer is None:
        return
    segments = {segment.row: segment for segment in batch.segments}
    texts: dict[tuple[int, str], list[str]] = {}

    def unwrapped(tables: ChoiceTables, ids: list[int]) -> str:
        return tokenizer.decode(ids[len(tables.wrap.before) : len(ids) - len(tables.wrap.after)])

    def text(source: int, name: str, entry: int) -> str:
        """As it was written, unless a limit may have cut it."""
        tables = formatter.readers[source].tables
        table = tables.questions if name == "question" else tables.choices
        ids = table.ids[table.edges[entry] : table.edges[entry + 1]].tolist()
        if len(ids) == tables.limits[name] and table.cut[0]:
            return unwrapped(tables, ids)
        if (source, name) not in texts:
            texts[source, name] = tables.texts(name)
        return texts[source, name][entry - 1]

    def known(name: str, row: int) -> Any:
        return batch[name][row].tolist() if name in batch and batch[f"{name}_present"][row] else None

    for part in formatter.parts(batch._rows):
        reader = formatter.readers[part.source]
        for at, row in enumerate(part.places.tolist()):
            state = {name: batch[name][row].tolist() for name in reader.numbers}
            for name in reader.texts:
                state[name] = unwrapped(reader.tables, batch[f"{name}_ids"][row][batch[f"{name}_mask"][row]].tolist())
            soft, logits, choices = known("soft", row), known("teacher_logits", row), []
            for number, entry in enumerate(filter(None, part.rows.choices[at].tolist())):
                answer, kept = int(batch["target"][row]) == number, bool(batch["choice_present"][row, number])
                numbers = (values[number] if values and kept else None for values in (soft, logits))
                choices.append(ShownChoice(text(part.source, "choice", entry), answer, not kept, *numbers))
            question, where = text(part.source, "question", int(part.rows.question[at])), segments[row]
            yield (
                row,
                ShownChoices(where.file, where.line, where.document, state, question, choices, known("score", row)),
            )
