"""How `plan`, `show`, `find` and `report` speak of a kind's rows. All text here is the user's own, and not escaped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from tokenloom.arrays import Ints
    from tokenloom.batch.batch import Batch
    from tokenloom.batch.run_source import RunSource
    from tokenloom.store.shard import Shard
    from tokenloom.tokenizer import Tokenizer


@dataclass(frozen=True)
class Line:
    """One line of a row that is no sequence of tokens."""

    label: str
    text: str
    mark: Literal["target", "dropped"] | None = None


@dataclass(frozen=True)
class RowDetail(ABC):
    """What `show` says of such a row. A subclass adds plain data, which is its JSON."""

    file: str | None
    line: int | None
    document: int

    @property
    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def lines(self, full: bool) -> Iterator[Line]:
        """Unless `full`, long lists are shortened."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """The lengths that a report draws for a source, and the limit that they are held against."""

    of: str
    limit: int
    limit_key: str
    fits: int
    """The most tokens that fit the limit."""
    lengths: Iterator["Ints"]
    too_long: int | None = None
    """Set where the lengths are cut already."""


class Display:
    """The defaults are for rows of tokens."""

    documents: ClassVar[str] = "documents"
    """What messages call its documents."""
    measured: ClassVar[str] = "documents"
    target: ClassVar[str] = "trained"
    """What a highlighted text is."""
    legend: ClassVar[str | None] = None
    """For the terminal, if its rows have details."""

    def batch_size(self, rows: str, seq_len: int) -> str:
        """The size of a batch of so many rows, in short."""
        return f"{rows} x {seq_len:,}"

    def rows(self, seq_len: int) -> str:
        """What a batch is made of, in words."""
        return f"rows of {seq_len:,} tokens"

    def measure(self, source: "RunSource", seq_len: int, lengths: Callable[[], Iterator["Ints"]]) -> Measure:
        """`lengths` yields the tokens of each document that have to fit in a row."""
        return Measure(of=self.measured, limit=seq_len, limit_key="seq_len", fits=seq_len + 1, lengths=lengths())

    def losses(self, source: "RunSource") -> Iterator[tuple[str, int, int, str]]:
        """(cause, amount, total, unit) of what its tables cut."""
        return iter(())

    def details(self, batch: "Batch", tokenizer: "Tokenizer | None") -> dict[int, RowDetail]:
        """For the rows of a batch that are not shown as passages of tokens."""
        return {}

    def find_in_strings(self, shard: "Shard", text: str) -> dict[int, str]:
        """The documents of a shard that hold the text outside their tokens, each with the string that has it."""
        return {}

    def has_text_tokens(self, shard: "Shard") -> bool:
        """Whether a shard's tokens spell text, and are not mere placeholders."""
        return True
