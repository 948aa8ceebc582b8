"""The batch shape of `kind: prompts`: lists with a prompt and its kept values for each row."""

from typing import Any, cast

import msgspec
import numpy as np

from tokenloom.arrays import groups
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.segments import SegmentTable
from tokenloom.batch.shape import BatchShape, Formatter, Presentation
from tokenloom.batch.step_plan import StepPlan
from tokenloom.errors import TokenloomError
from tokenloom.kinds.prompts.stored import AS_TEXT, PROMPTS
from tokenloom.order.layout import Layout, LayoutContext
from tokenloom.order.layouts import LayoutOptions
from tokenloom.order.run import Run
from tokenloom.order.single import Single
from tokenloom.store.column_reader import ColumnReader
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.vocabulary import Vocabulary


class OnePromptPerRow(LayoutOptions):
    """Each document is one row."""

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        return Single(setting)


class PromptShape(BatchShape, Formatter):
    """Builds batches of prompts. Each row has objects of its own, since trainers append to a prompt's messages."""

    rows_key = "prompt"

    def __init__(self, run: Run, sources: list[RunSource], vocabulary: Vocabulary | None) -> None:
        super().__init__(run, sources, vocabulary)
        stores = {source.name: cast(StoreFiles, source.files) for source in sources}
        self._readers = [ColumnReader(files, PROMPTS) for files in stores.values()]
        forms = {AS_TEXT in files.manifest.counts: name for name, files in stores.items()}
        if len(forms) > 1:
            raise TokenloomError(
                f'Source "{forms[True]}" has prompts as text and "{forms[False]}" as messages, which cannot share a '
                "batch. Give them the same prompt_as."
            )
        self.as_text = True in forms
        """Whether prompts are strings, and not lists of messages."""
        for name in sorted(self.columns.types.keys() & {"prompt", "row_present"}):
            raise TokenloomError(f'keep: a batch of prompts has its own "{name}". Write keep: {{NEW_NAME: {name}}}.')
        # Which keys are no input to a model depends on the recipe here.
        self.answers = frozenset({"row_present", *self.columns.types})  # type: ignore[misc]

    def formatter(self, presentation: Presentation) -> Formatter:
        if presentation.format != "shifted":
            raise TokenloomError(
                f'format="{presentation.format}" is for rows of tokens. Leave it out for kind: prompts.'
            )
        return self

    def write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], None]:
        size = stop - start
        table = SegmentTable.of_rows(self.sources, plan.own[start:stop])
        batch: dict[str, Any] = {name: [None] * size for name in ("prompt", *self.columns.types)}
        for source_id, at in groups(table.source):
            index = cast(DocumentIndex, self.sources[source_id].index)
            stored = self._readers[source_id].lists(*index.home(table.document[at]))
            for row, data in zip(table.row[at].tolist(), stored, strict=True):
                batch["prompt"][row] = msgspec.json.decode(data.data)
        for name in self.columns.types:
            values = self.columns.of_segments(name, table)
            for row, value in zip(table.row.tolist(), values, strict=True):
                batch[name][row] = _plain(value)
        batch["row_present"] = np.isin(np.arange(size), table.row)
        return batch, None


def _plain(value: Any) -> Any:
    """A kept value as Python's own types. A column of floats holds NaN for a missing value, which becomes None."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return None if value != value else value
