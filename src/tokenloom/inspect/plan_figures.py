"""The result of `plan`, as plain data. `dataclasses.asdict` of a Plan is JSON.

docs/guides/plan.md explains each figure.
"""

from dataclasses import dataclass
from typing import Any

from tokenloom.inspect.overlap import Overlap


@dataclass(frozen=True)
class Counts:
    """Totals for some rows, over all ranks. Their `positions` are `inputs` plus `padding`."""

    rows: int
    positions: int
    inputs: int
    targets: int
    padding: int
    cropped_rows: int
    cropped_tokens: int


@dataclass(frozen=True, kw_only=True)
class SourceFigures:
    """What one source gives to some steps."""

    served: Counts
    share_asked: float | None
    """None for a source in the pool, and over phases that ask for different shares. On a ramp, the mean."""
    share_reached: float
    passes: float
    """Rows served, over the rows of one pass."""


@dataclass(frozen=True, kw_only=True)
class Period:
    """The figures for steps first_step:end_step, without those in `skip_steps`."""

    first_step: int
    end_step: int
    served: Counts
    """With the empty rows."""
    empty_rows: int
    sources: dict[str, SourceFigures]


@dataclass(frozen=True, kw_only=True)
class PhasePlan(Period):
    """The figures for one phase. The pool is the sources without a share."""

    batch_size: int
    """At the end of its ramp, if it has one."""
    batch_sizes: tuple[int, int]
    """Those of its first and its last step."""
    seq_len: int
    shares_moved: dict[str, tuple[float, float]]
    """For each source whose share a ramp of this phase moves: the share before it, and the one that it leads to."""
    ramp: dict[str, int]
    """The steps over which it moves `shares` and `batch_size`, for those that it does not change at once."""
    new_passes: dict[str, float]
    """The sources that start a new pass with it, and the part of the old one that is left unserved."""
    pool_asked: float
    pool_reached: float
    steps_per_epoch: float | None
    """The mean over the phase. None where the pool gives it no row."""


@dataclass(frozen=True, kw_only=True)
class SplitSize:
    """The size of one split of a source."""

    documents: int
    tokens: int
    bytes_per_token: float | None
    """None for synthetic tokens."""


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """One source's sizes, and what is left out of it on the way to batches."""

    layout: str | None
    """None for a source without a train split."""
    objective: dict[str, Any] | None = None
    """Its name, settings and token ids. None for the next token."""
    group_of: str | None = None
    """The source whose `group_by` made it. The counts of that source's store stand under the first of its groups."""
    pooled: bool
    splits: dict[str, SplitSize]
    rows_per_pass: int
    preparing: dict[str, int]
    """The records read, and those left out for each reason, over all splits."""
    cut_per_pass: dict[str, int]
    """What the layout cuts or leaves out, crops aside."""
    drop_last: Counts
    skip_steps: Counts
    blanked_inputs: int = 0
    blanked_targets: int = 0
    """What the phases' `exclude` takes from the served steps. The other figures count those inputs as padding."""


@dataclass(frozen=True, kw_only=True)
class RemovedExample:
    """The start of a removed document, and of what it matched, if anything."""

    file: str
    line: int
    text: str
    other_file: str | None
    other_line: int | None
    other_text: str | None
    score: float | None
    """How well they match, from 0 to 1."""
    why: str | None = None


@dataclass(frozen=True, kw_only=True)
class Removed:
    """What one selection has removed from one source."""

    source: str
    key: str
    """The recipe key that asks for the selection."""
    cause: str
    """As `find` names it."""
    split: str | None
    """None, as `tokens`, for what was removed when the store was made, which is counted over all splits."""
    documents: int
    of_documents: int
    """How many the earlier selections had left."""
    tokens: int | None
    examples: list[RemovedExample]


@dataclass(frozen=True, kw_only=True)
class LedgerLine:
    """The targets in the documents that have one value."""

    value: str | None
    """None for null."""
    targets: int
    sources: dict[str, int]
    """The targets of each source that has such a training document."""


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """The targets of the planned steps, by the values of a kept column."""

    column: str
    values: list[LedgerLine]
    """Most targets first."""
    without_column: dict[str, int]
    """The targets of each source that does not keep the column."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run trains on: in total, by source, by phase and by period."""

    steps: int
    """Those that are counted, with the skipped ones. Without `until`, that is `len(loader)`."""
    run_steps: int | None
    """Those of the whole run. None for `steps: forever`."""
    skipped_steps: int
    kind: str
    """The name of its batches. A row that is no sequence of tokens counts as one position, input and target."""
    seq_len: int
    """That of its first phase."""
    share_of: str
    epoch_steps: list[int]
    """The steps of each epoch that begins in the counted steps. Empty for a run by `steps`."""
    sources: dict[str, SourcePlan]
    run: Period
    phases: list[PhasePlan]
    timeline: list[Period]
    """The run in consecutive periods, if any were asked for. None of them straddles two phases."""
    ledger: Ledger | None
    removals: list[Removed]
    overlaps: list[Overlap]
    warnings: list[str]
