"""The BatchShape interface, which turns a step's rows into a batch's arrays. Each kind names its shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from tokenloom.arrays import Ints
from tokenloom.batch.block_prefetch import BlockPrefetcher
from tokenloom.batch.columns import RunColumns
from tokenloom.batch.run_source import RunSource
from tokenloom.batch.step_plan import StepPlan
from tokenloom.batch.unpacked import Unpacked
from tokenloom.batch.weights import RunWeights
from tokenloom.errors import TokenloomError
from tokenloom.order.run import Run
from tokenloom.order.stream import Rows
from tokenloom.store.vocabulary import Vocabulary

FORMATS = ("shifted", "hf", "flat", "padded")
Labels = Literal["shifted", "aligned", "none"]
PlanAhead = Callable[[int, StepPlan], StepPlan | None]
"""Plans from a step on, given the plan before it."""


@dataclass(frozen=True)
class Presentation:
    """A batch format with its options. The targets of a step are the same in all formats."""

    format: str
    pad_id: int = 0
    bounds: bool = True
    """Whether `hf` has the bounds of its sequences, where documents are isolated."""
    labels: Labels = "shifted"
    """`aligned` is for a model that takes the mean over labels as they stand, which is right for a whole step only."""
    applies_weights: bool = False
    """Whether a trainer applies `loss_weights`. Otherwise a batch with them has no `labels`, and so no wrong loss."""


class Formatter(ABC):
    """Writes the batches of one shape in one format."""

    @abstractmethod
    def write(self, plan: StepPlan, step: int, start: int, stop: int) -> tuple[dict[str, Any], Unpacked | None]:
        """The arrays for `plan.own[start:stop]` and, if the format unpacks rows, the map back to the packed ones."""

    def row_bounds(self, plan: StepPlan, start: int, stop: int, width: int) -> dict[str, Any]:
        """The variable-length attention keys for a micro-batch of these rows, which cannot be sliced from a batch."""
        return {}


class BatchShape(ABC):
    """Reads the rows of a run's sources. All its formatters share its open files."""

    sides: ClassVar[tuple[str, ...]] = ()
    """The prefix of the keys of each token sequence in a row. A shape without any has no formats."""
    answers: ClassVar[frozenset[str]] = frozenset()
    """The keys with which a model's output is compared."""
    rows_key: ClassVar[str]
    """A key with one entry for each row."""
    answers_of_all_shapes: ClassVar[set[str]] = set()
    """The `answers` of every shape that has been imported, for a batch that no longer knows its shape."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        BatchShape.answers_of_all_shapes.update(cls.answers)

    def __init__(self, run: Run, sources: list[RunSource], vocabulary: Vocabulary | None) -> None:
        self.run = run
        self.sources = sources
        self.vocabulary = vocabulary
        self.columns = RunColumns(sources)
        self.weights = RunWeights(sources) if any(source.has_weights for source in sources) else None

    @abstractmethod
    def formatter(self, presentation: Presentation) -> Formatter: ...

    def locate(self, rows: Rows) -> Any:
        """Precomputes where the rows of a plan lie, without reading a token. The result is `StepPlan.located`."""
        return None

    def block_prefetcher(self, plan_ahead: PlanAhead, room: int) -> BlockPrefetcher | None:
        """A prefetcher for a download cache of `room` bytes, or None if no source is read by block."""
        return None

    def text_bytes(self, rows: Rows, unpacked: Unpacked | None = None) -> Ints:
        """The bytes of text under the targets of each row."""
        raise TokenloomError("num_bytes and row_bytes count the text under targets, and these rows have none.")


@runtime_checkable
class HasClasses(Protocol):
    """A BatchShape whose rows each pick one of some classes."""

    def classes(self) -> dict[str, list[str]]:
        """For each source, the names of the classes that all its rows have. Empty where rows differ in them."""

    def drops_classes(self) -> bool:
        """Whether a row may be served with only some of its classes."""
