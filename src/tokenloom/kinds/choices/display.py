"""How `plan`, `show`, `find` and `report` speak of rows of choices."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from tokenloom.arrays import Ints, slices
from tokenloom.batch.run_source import RunSource
from tokenloom.kinds.choices import stored
from tokenloom.kinds.display import Display, Measure, RowDetail
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.batch.batch import Batch
    from tokenloom.kinds.choices.tables.source import ChoiceTables


class ChoiceDisplay(Display):
    """A row is served whole, so it is shown as its texts and counted as one document."""

    target = "the answer"
    legend = "The answer is marked with *, and a dropped choice with x."

    def batch_size(self, rows: str, seq_len: int) -> str:
        return f"{rows} rows"

    def rows(self, seq_len: int) -> str:
        return "rows of choices"

    def measure(self, source: RunSource, seq_len: int, lengths: Callable[[], Iterator[Ints]]) -> Measure:
        """The texts of the states, or the questions if there are none."""
        tables = cast("ChoiceTables", source.tables)
        filled = next(number for number, entry in enumerate(tables.folder.manifest.shards) if entry.documents)
        if parts := stored.text_parts(tables.folder.shard(filled)):
            return Measure(
                of="states, by their longest text",
                limit=tables.limits["state"],
                limit_key="max_length",
                fits=tables.state_room,
                lengths=(
                    np.max([source.index.column(f"length_{part}", documents) for part in parts], axis=0)
                    for documents in slices(source.index.count)
                ),
            )
        return Measure(
            of="distinct questions, as cut",
            limit=tables.limits["question"],
            limit_key="max_length",
            fits=tables.limits["question"],
            lengths=iter([np.diff(tables.questions.edges[:])[1:]]),
            too_long=int(tables.questions.cut[0]),
        )

    def losses(self, source: RunSource) -> Iterator[tuple[str, int, int, str]]:
        tables = cast("ChoiceTables", source.tables)
        rows = sum(split.documents for split in tables.folder.manifest.splits.values())
        totals = {"state": rows, "question": len(tables.questions.keys), "choice": len(tables.choices.keys)}
        for what, (count, _) in tables.truncated().items():
            yield "Cut by max_length", count, max(count, totals[what]), f"{what}s"

    def details(self, batch: "Batch", tokenizer: Tokenizer | None) -> dict[int, RowDetail]:
        from tokenloom.kinds.choices.shown_rows import shown_rows

        return {} if tokenizer is None else dict(shown_rows(batch, tokenizer))

    def find_in_strings(self, shard: Shard, text: str) -> dict[int, str]:
        """Questions and choices are stored as strings, and only states as tokens."""
        strings = {stored.string_key(string): string for _, string in stored.strings(shard) if text in string}
        rows = shard.array("rows")
        numbers = np.arange(len(rows))
        columns = [(numbers, rows[:, stored.QUESTION_KEY]), (numbers, rows[:, stored.LABEL_KEY])]
        if shard.rows("choices"):
            columns.append((np.repeat(numbers, rows[:, stored.CHOICES]), shard.array("choices")))
        found: dict[int, str] = {}
        for owners, keys in columns:
            at = np.isin(keys, np.array(list(strings), np.int64))
            for row, key in zip(owners[at].tolist(), keys[at].tolist(), strict=True):
                found.setdefault(row, strings[key])
        return found

    def has_text_tokens(self, shard: Shard) -> bool:
        return bool(stored.text_parts(shard))
