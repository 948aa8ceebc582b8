"""Collects a report's data: the plan, length histograms, losses and sample rows.

All text here is the user's own and is not escaped. Whoever prints it does that.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from tokenloom.arrays import Ints, slices
from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomWarning
from tokenloom.inspect.find_rows import Tracer
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.plan_figures import Plan
from tokenloom.inspect.plan_tally import Progress
from tokenloom.inspect.show import ShownRow, show_step
from tokenloom.kinds.kind import Kind
from tokenloom.loader import Loader
from tokenloom.private import public_name, public_names
from tokenloom.recipe import RecipeLike, load_recipe
from tokenloom.select.table import SELECTIONS
from tokenloom.sources.open_run import OpenRun

PERIODS = 60
EXAMPLES = 3
CHUNK = 1 << 16
_BINS_PER_DOUBLING = 3
_LEFT_OUT_RECORDS = {"filtered": "Filtered by where", "skipped": "Bad records", "dropped": "Gave no document"}


@dataclass(frozen=True)
class Limit:
    """Another limit on a source's lengths, with the same figures as `Lengths` has for its first."""

    limit: int
    fits: int
    too_long: int


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """A histogram of a source's training lengths, in tokens. Bin k counts edges[k] < length <= edges[k + 1]."""

    of: str
    """What was measured."""
    limit: int
    limit_key: str
    """The recipe's key for the limit."""
    fits: int
    """The most tokens that fit the limit, which is one of the edges unless all are far from it."""
    edges: list[int]
    counts: list[int]
    mean: float
    longest: int
    too_long: int
    later: list[Limit] = field(default_factory=list)
    """The other lengths of the run's phases."""

    @property
    def limits(self) -> list[Limit]:
        return [Limit(self.limit, self.fits, self.too_long), *self.later]


@dataclass(frozen=True)
class Loss:
    """How much of a source one cause leaves out, or leaves untrained."""

    source: str
    cause: str
    amount: int
    total: int
    unit: str
    """What both are counted in."""


@dataclass(frozen=True)
class SampleRow:
    """A row that the report shows in full."""

    step: int
    row: ShownRow


@dataclass(frozen=True, kw_only=True)
class Report:
    """All that the page shows."""

    title: str
    tokenizer: str | None
    plan: Plan
    lengths: dict[str, Lengths]
    losses: list[Loss]
    samples: list[SampleRow]


def make_report(
    recipe: RecipeLike,
    *,
    step: int | None = None,
    until: int | None = None,
    prepare: bool = True,
    progress: Progress = int,
    **overrides: Any,
) -> Report:
    """Collects the report of a run. Its samples are the rows of `step`, or else an early row of each source.

    `until` counts only the steps before that one.
    """
    recipe = load_recipe(recipe, **overrides)
    plan = make_plan(recipe, prepare=prepare, periods=PERIODS, until=until, examples=EXAMPLES, progress=progress)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TokenloomWarning)  # the plan lists them
        loader = Loader(recipe, rank=0, world_size=1, format="shifted", tensors="numpy", prepare=prepare)
    with loader:
        open_run = loader.cursor.run
        if step is None:
            tracer = Tracer(open_run.order, 0, plan.steps)
            first_rows = filter(None, map(tracer.first_row, range(len(open_run.sources))))
            steps = [show_step(loader, at, [row]) for at, row in first_rows]
        else:
            steps = [show_step(loader, step)]
        report = Report(
            title=recipe.file.name if recipe.file else ", ".join(recipe.sources),
            tokenizer=public_name(open_run.vocabulary.name) if open_run.vocabulary else None,
            plan=plan,
            lengths={
                source.name: _against_each_length(open_run.kind, source, plan)
                for source in open_run.sources
                if source.files is not None
            },
            losses=[loss for name in plan.sources for loss in _losses(open_run, plan, name) if loss.amount],
            samples=[SampleRow(shown.step, row) for shown in steps for row in shown.rows if row.source is not None],
        )
        named = {name for store_files in open_run.files.values() for name in store_files.manifest.files}
        named |= {one.other_file for removed in plan.removals for one in removed.examples if one.other_file}
        files = sorted(named)
        return _with_public_names(
            report, {old: new for old, new in zip(files, public_names(files), strict=True) if old != new}
        )


def _with_public_names(value: Any, names: dict[str, str], name: str = "") -> Any:
    """The report with the public names of files, wherever it names one. The text of samples stays as it is."""
    if not names:
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{own.name: _with_public_names(getattr(value, own.name), names, own.name) for own in fields(value)}
        )
    if isinstance(value, list):
        return [_with_public_names(item, names, name) for item in value]
    if name in ("warnings", "why") and value is not None:
        for old in sorted((old for old in names if old in value), key=len, reverse=True):
            value = value.replace(old, names[old])
    return names.get(value, value) if name in ("file", "other_file") else value


def _against_each_length(kind: Kind, source: RunSource, plan: Plan) -> Lengths:
    seq_lens = dict.fromkeys(phase.seq_len for phase in plan.phases)
    first, *later = (_lengths(kind, source, seq_len) for seq_len in seq_lens)
    return replace(first, later=[Limit(one.limit, one.fits, one.too_long) for one in later])


def _lengths(kind: Kind, source: RunSource, seq_len: int) -> Lengths:
    """Bins a source's lengths on a logarithmic scale that has an edge at the limit."""

    def row_lengths() -> Iterator[Ints]:
        return (kind.row_lengths(source.index, documents) for documents in slices(source.index.count, CHUNK))

    measure = kind.display.measure(source, seq_len, row_lengths)
    fits = measure.fits if source.objective is None else source.layout.setting.cut.longest(seq_len)
    steps = np.arange(-27 * _BINS_PER_DOUBLING, 62 * _BINS_PER_DOUBLING) / _BINS_PER_DOUBLING
    edges = np.unique(np.minimum(fits * 2.0**steps, 2.0**62).astype(np.int64))
    counts = np.zeros(len(edges) - 1, np.int64)
    total = 0
    longest = 0
    for lengths in measure.lengths:
        counts += np.bincount(np.searchsorted(edges, np.maximum(lengths, 1)) - 1, minlength=len(counts))
        total = total + int(lengths.sum())
        longest = max(longest, int(lengths.max()))
    first, last = np.flatnonzero(counts)[[0, -1]]
    return Lengths(
        of=measure.of,
        limit=measure.limit,
        limit_key=measure.limit_key,
        fits=fits,
        edges=edges[first : last + 2].tolist(),
        counts=counts[first : last + 1].tolist(),
        mean=total / int(counts.sum()),
        longest=longest,
        too_long=int(counts[edges[1:] > fits].sum()) if measure.too_long is None else measure.too_long,
    )


def _losses(open_run: OpenRun, plan: Plan, name: str) -> Iterator[Loss]:
    """Yields what each cause takes from a source, in the order in which the causes act."""
    source = plan.sources[name]
    files = open_run.files.get(name)
    whole = source.group_of or name
    for what, cause in _LEFT_OUT_RECORDS.items():
        yield Loss(whole, cause, source.preparing.get(what, 0), source.preparing.get("records", 0), "records")
    if files is not None and open_run.speaks_for_its_store(name):
        splits = open_run.ungrouped[whole].folder.manifest.splits
        stored = sum(shard.tokens for shard in files.manifest.shards)
        acting = (one.key for one in SELECTIONS.values() if any(map(source.preparing.get, one.counts)))
        keys = ", ".join(dict.fromkeys(acting))
        unchosen = stored - sum(split.tokens for split in splits.values())
        yield Loss(whole, f"Removed by {keys}", unchosen, stored, "tokens")
        held_out = sum(split.tokens for split_name, split in splits.items() if split_name != "train")
        yield Loss(whole, "Held out", held_out, stored, "tokens")
    if (part := plan.run.sources.get(name)) is None:
        return
    unserved = source.preparing.get("repeated_0_times", 0)
    yield Loss(name, "Removed by repeat", unserved, source.splits["train"].documents, "documents")
    cut = source.cut_per_pass
    served = part.served
    how = " or ".join(fate for fate in ("truncated", "dropped") if cut.get(f"documents_{fate}")) or "truncated"
    yield Loss(name, f"Too long, {how}", cut.get("tokens_lost", 0), source.splits["train"].tokens, "tokens a pass")
    for loss in open_run.kind.display.losses(open_run.sources[open_run.order.names.index(name)]):
        yield Loss(name, *loss)
    untargeted = cut.get("rows_without_targets", 0)
    yield Loss(name, "Without a target", untargeted, source.rows_per_pass + untargeted, "rows a pass")
    untargeted = cut.get("pieces_without_targets", 0)
    yield Loss(
        name, "Without a target", untargeted, max(untargeted, source.splits["train"].documents), "documents, or parts"
    )
    yield Loss(name, "Cropped", served.cropped_tokens, served.inputs + served.cropped_tokens, "inputs")
    drawn = served.targets + source.drop_last.targets + source.skip_steps.targets + source.blanked_targets
    yield Loss(name, "drop_last", source.drop_last.targets, drawn, "targets")
    yield Loss(name, "skip_steps", source.skip_steps.targets, drawn, "targets")
    yield Loss(name, "Blanked by exclude", source.blanked_targets, drawn, "targets")
    yield Loss(name, "Masked: read, but no loss", served.inputs - served.targets, served.positions, "positions")
    yield Loss(name, "Padding", served.padding, served.positions, "positions")
