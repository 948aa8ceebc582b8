"""How `plan`, `show`, `find` and `report` speak of prompts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.arrays import Ints
from tokenloom.batch.run_source import RunSource
from tokenloom.kinds.display import Display, Line, Measure, RowDetail
from tokenloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.batch.batch import Batch


@dataclass(frozen=True)
class ShownPrompt(RowDetail):
    """One row as the trainer gets it."""

    prompt: str | list[dict[str, Any]]

    @property
    def summary(self) -> str:
        if isinstance(self.prompt, str):
            return "a text"
        return "1 message" if len(self.prompt) == 1 else f"{len(self.prompt):,} messages"

    def lines(self, full: bool) -> Iterator[Line]:
        if isinstance(self.prompt, str):
            yield Line("prompt:", self.prompt)
        else:
            yield from (Line(f"{message['role']}:", message["content"]) for message in self.prompt)


class PromptDisplay(Display):
    """A prompt is served whole, so it is shown as its messages and counted as one document."""

    documents = "prompts"
    legend = "Prompts are shown without a template, as the trainer gets them."

    def batch_size(self, rows: str, seq_len: int) -> str:
        return f"{rows} prompts"

    def rows(self, seq_len: int) -> str:
        return "prompts"

    def measure(self, source: RunSource, seq_len: int, lengths: Callable[[], Iterator[Ints]]) -> Measure:
        """No limit applies, so the chart ends at the longest prompt."""
        longest = max(int(part.max(initial=1)) for part in lengths())
        of = "prompts, without a template"
        return Measure(of=of, limit=longest, limit_key="the longest", fits=longest, lengths=lengths())

    def details(self, batch: "Batch", tokenizer: Tokenizer | None) -> dict[int, RowDetail]:
        return {
            segment.row: ShownPrompt(segment.file, segment.line, segment.document, batch["prompt"][segment.row])
            for segment in batch.segments
        }
