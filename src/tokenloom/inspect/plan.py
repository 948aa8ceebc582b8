"""The plan of a run: what its batches will hold, counted exactly and without reading a token."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.inspect.blanked import BlankedRows
from tokenloom.inspect.overlap import Overlap, find_overlaps
from tokenloom.inspect.plan_figures import Counts, Period, PhasePlan, Plan, SourceFigures, SourcePlan, SplitSize
from tokenloom.inspect.plan_ledger import make_ledger
from tokenloom.inspect.plan_places import skipped_ranges
from tokenloom.inspect.plan_removals import list_removals
from tokenloom.inspect.plan_tally import INPUTS, ROWS, TARGETS, Progress, Tallies
from tokenloom.inspect.plan_values import numbered_values
from tokenloom.order.run import FOREVER, Run
from tokenloom.order.schedule import ONE, POOL, Stage
from tokenloom.order.stream import EMPTY
from tokenloom.recipe import RecipeLike, load_recipe
from tokenloom.sources.open_run import OpenRun
from tokenloom.sources.repeats import MANY_PASSES
from tokenloom.splits import train_first
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.store import stores_of


def make_plan(
    recipe: RecipeLike,
    *,
    prepare: bool = True,
    periods: int = 0,
    until: int | None = None,
    by: str | None = None,
    examples: int = 0,
    progress: Progress = int,
    **overrides: Any,
) -> Plan:
    """Counts what a run trains on. The figures equal those of the batches that a loop serves to a single rank.

    `until` counts only the steps before that one, and changes nothing in the run. `by` names a kept column, and adds
    the ledger of its values. The timeline gets about `periods` entries, and each removal up to `examples` examples,
    whose tokens alone are read. `overrides` replace keys of the recipe. Warnings are not raised but listed in the plan.
    """
    recipe = load_recipe(recipe, **overrides)
    if until is not None and until < 1:
        raise TokenloomError(f"until is at least 1 (got {until}). Before step 0, nothing is trained.")
    if recipe.steps == "forever" and until is None:
        raise TokenloomError("A run with steps: forever has no totals. Say how many steps to count, with --until N.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TokenloomWarning)
        open_run = OpenRun(recipe, "train", prepare, True)
    run = open_run.order
    steps = run.steps if until is None else until
    if steps > run.steps and run.steps != FOREVER:
        raise TokenloomError(f"--until {steps:,}: the run has {run.steps:,} steps. Give that many or fewer.")
    if steps * max(run.batch_sizes) * run.seq_len >= FOREVER:
        raise TokenloomError(f"{steps:,} steps hold too many tokens to count. Count fewer, with --until N.")
    values = {} if by is None else numbered_values(open_run, by)

    # Tally each phase, period by period. `drawn` includes the skipped steps, and `served` does not.
    tallies = Tallies(run, len(open_run.kind.shape().sides) or 1, progress)
    skips = sorted(step for step in recipe.skip_steps if step < steps)
    blanked_rows = BlankedRows(open_run, steps, progress)
    served = tallies.zero()
    skipped = tallies.zero()
    dropped = tallies.zero()
    blanked = tallies.zero()
    phases = []
    timeline = []
    passes = np.zeros(len(run.names))
    for stage, end in _phases(run, steps):
        drawn = tallies.zero()
        left_out = tallies.zero()
        for first, last in _periods(run, stage.from_step, end, -(-steps // max(1, periods))):
            whole, missing = _count(tallies, first, last, skips)
            blank = blanked_rows.tally(tallies.zero(), first, last)
            blanked = blanked + blank
            whole = whole - blank
            drawn = drawn + whole
            left_out = left_out + missing
            if periods:
                timeline.append(_period(run, first, last, whole - missing, _passes(run, stage, whole - missing)))
        served = served + drawn - left_out
        skipped = skipped + left_out
        passes += _passes(run, stage, drawn - left_out)
        phases.append(_phase(run, stage, end, drawn, drawn - left_out))
    if run.by_epochs:
        dropped += sum(tallies.of_dropped(stretch) for stretch in run.stretches if stretch.end <= steps)

    total = _period(run, 0, steps, served, passes)
    overlaps = _overlaps(open_run, total)
    epochs = run.steps_of_epochs() if run.by_epochs else []
    raised = [str(warning.message) for warning in caught if issubclass(warning.category, TokenloomWarning)]
    return Plan(
        steps=steps,
        run_steps=None if run.steps == FOREVER else run.steps,
        skipped_steps=len(skips),
        kind=open_run.kind.batches,
        seq_len=run.stages[0].length.seq_len,
        share_of=run.recipe.share_of,
        epoch_steps=[len(epoch) for epoch in epochs if epoch.start < steps or until is None],
        sources={name: _source(open_run, name, dropped, skipped, blanked) for name, _ in open_run.recipe.ordered()},
        run=total,
        phases=phases,
        timeline=timeline,
        ledger=None if by is None else make_ledger(open_run, by, values, total, blanked_rows, progress),
        removals=list_removals(open_run, examples),
        overlaps=overlaps,
        warnings=[*raised, *map(printable, _warnings(open_run, total, overlaps))],
    )


def _phases(run: Run, steps: int) -> list[tuple[Stage, int]]:
    """The phases that start in the first `steps` steps, each with the step after its last among those."""
    begun = [stage for stage in run.stages if stage.from_step < steps]
    return list(zip(begun, [*(stage.from_step for stage in begun[1:]), steps], strict=True))


def _periods(run: Run, first: int, end: int, size: int) -> Iterator[tuple[int, int]]:
    """Divides steps first:end into periods. Cuts lie between `bucket` groups, since shares do not hold inside one."""
    return itertools.pairwise(sorted({run.group(step).start for step in range(first, end, size)} | {end}))


def _count(tallies: Tallies, first: int, end: int, skips: list[int]) -> tuple[Ints, Ints]:
    """The tally of steps first:end, and that of the skipped ones among them."""
    skipped = sum((tallies.of_steps(*own) for own in skipped_ranges(skips, first, end)), tallies.zero())
    return tallies.of_steps(first, end), skipped


def _passes(run: Run, stage: Stage, tally: Ints) -> Array:
    """The passes over each source that some steps of a stage make."""
    sizes = [run.all_streams.layout(name, stage.length).rows for name in run.names]
    passes: Array = tally[:EMPTY, ROWS] / sizes
    return passes


def _mean_shares(run: Run, first: int, end: int) -> dict[str, float]:
    """What each stream is asked for in steps first:end, as the mean over their positions."""
    sums: Counter[str] = Counter()
    total = 0
    for stretch in run.stretches_of(first, end):
        size = (min(end, stretch.end) - max(first, stretch.first)) * stretch.batch_size * stretch.seq_len
        sums.update({name: share * size for name, share in stretch.shares.items()})
        total += size
    return {name: part / (total * ONE) for name, part in sums.items()}


def _counts(line: Ints) -> Counts:
    rows, positions, inputs, targets, *cropped = line.tolist()
    return Counts(rows, positions, inputs, targets, positions - inputs, *cropped)


def _period(run: Run, first: int, end: int, tally: Ints, passes: Array) -> Period:
    costs = tally[:EMPTY, ROWS if run.recipe.share_of == "rows" else TARGETS].tolist()
    total = max(1, sum(costs))
    parts = {}
    stages = list({stretch.stage.from_step: stretch.stage for stretch in run.stretches_of(first, end)}.values())
    means = _mean_shares(run, first, end)
    for name, own, line, cost in zip(run.names, passes.tolist(), tally[:EMPTY], costs, strict=True):
        is_asked = (
            len({stage.shares.get(name, 0) for stage in stages}) == 1 and run.recipe.sources[name].share is not None
        )
        parts[name] = SourceFigures(
            served=_counts(line),
            share_asked=means.get(name, 0.0) if is_asked else None,
            share_reached=cost / total,
            passes=own,
        )
    served = _counts(tally.sum(axis=0))
    return Period(first_step=first, end_step=end, served=served, empty_rows=int(tally[EMPTY, ROWS]), sources=parts)


def _phase(run: Run, stage: Stage, end: int, drawn: Ints, served: Ints) -> PhasePlan:
    period = _period(run, stage.from_step, end, served, _passes(run, stage, served))
    steps_per_epoch = None
    if run.by_epochs:
        steps_per_epoch = run.steps / len(run.steps_of_epochs())
    elif stage.pool:
        pool = run.all_streams.open(POOL, stage.length, stage.pool)[0]
        if rows := int(drawn[pool.sources, ROWS].sum()):
            steps_per_epoch = (end - stage.from_step) * pool.size / rows
    moved = _shares_moved(run, stage)
    ramped = ("shares", "batch_size") if moved else ("batch_size",)
    return PhasePlan(
        **vars(period),
        batch_size=stage.batch_size,
        batch_sizes=(run.stretch(stage.from_step).batch_size, run.stretch(end - 1).batch_size),
        seq_len=stage.length.seq_len,
        shares_moved=moved,
        ramp={what: steps for what, steps in stage.ramps.items() if what in ramped},
        new_passes=_new_passes(run, stage),
        pool_asked=_mean_shares(run, stage.from_step, end).get(POOL, 0.0),
        pool_reached=sum((part.share_reached for part in period.sources.values() if part.share_asked is None), 0.0),
        steps_per_epoch=steps_per_epoch,
    )


def _shares_moved(run: Run, stage: Stage) -> dict[str, tuple[float, float]]:
    """Both ends of a stage's ramp of shares, for each source that it moves."""
    if "shares" not in stage.ramps:
        return {}
    before = dict(run.stretch(max(0, stage.from_step - 1)).shares)
    if not stage.from_step:  # no step has the shares that the sources state
        stated = {name: source.share for name, source in run.recipe.sources.items()}
        before |= {name: round(share * ONE) for name, share in stated.items() if isinstance(share, int | float)}
    ends = {name: (before.get(name, 0) / ONE, stage.shares.get(name, 0) / ONE) for name in run.names}
    return {name: (old, new) for name, (old, new) in ends.items() if not math.isclose(old, new)}


def _new_passes(run: Run, stage: Stage) -> dict[str, float]:
    """The sources whose pass a stage cuts short, with the part of it that is left unserved."""
    if not stage.from_step:
        return {}
    before = run.stretch(stage.from_step - 1)
    after = run.stretch(stage.from_step)
    places = before.mix.places(before.stop)
    found: dict[str, float] = {}
    for number, course in before.mix.origin.courses.items() if after.mix is not before.mix else ():
        current = course.pass_at(places[number])
        if after.mix.origin.courses[number].pass_at(after.mix.origin.places[number]) > current:
            left = (course.end_of_pass(current) - places[number]) / course.stream.size
            found |= dict.fromkeys(course.sources, left)
    return found


def _source(open_run: OpenRun, name: str, dropped: Ints, skipped: Ints, blanked: Ints) -> SourcePlan:
    source = open_run.recipe.sources[name]
    files = open_run.files.get(name)
    synthetic = source.synthetic_keys.splits if source.synthetic_keys else {}
    splits = {split: SplitSize(documents=1, tokens=tokens, bytes_per_token=None) for split, tokens in synthetic.items()}
    if files is not None:
        splits = {
            split: SplitSize(documents=len(store), tokens=store.num_tokens, bytes_per_token=store.bytes_per_token)
            for split, store in stores_of(files).items()
        }
    source_id = open_run.order.names.index(name) if "train" in splits else None
    run_source = None if source_id is None else open_run.sources[source_id]
    preparing = {}
    if files is not None and open_run.speaks_for_its_store(name):
        preparing = files.manifest.counts | open_run.opened[name].tables.counts
    if run_source is not None and isinstance(run_source.index, DocumentIndex):
        preparing |= {what: count for what, count in run_source.index.counts.items() if count}
    return SourcePlan(
        layout=run_source.options.layout if run_source else None,
        objective=run_source.objective_facts if run_source else None,
        group_of=open_run.opened[name].group_of if files is not None else None,
        pooled=run_source is not None and source.share is None,
        splits=splits,
        rows_per_pass=run_source.layout.rows if run_source else 0,
        preparing=dict(preparing),
        cut_per_pass=_cut(run_source) if run_source else {},
        drop_last=_counts(np.zeros_like(dropped[0]) if source_id is None else dropped[source_id]),
        skip_steps=_counts(np.zeros_like(skipped[0]) if source_id is None else skipped[source_id]),
        blanked_inputs=0 if source_id is None else int(blanked[source_id, INPUTS]),
        blanked_targets=0 if source_id is None else int(blanked[source_id, TARGETS]),
    )


def _cut(source: RunSource) -> dict[str, int]:
    """The nonzero counts of what the layout and the kind's tables cut in each pass."""
    losses = source.layout.losses | source.tables.cut_per_pass
    return {what: count for what, count in losses.items() if count}


def _overlaps(open_run: OpenRun, total: Period) -> list[Overlap]:
    """Finds held-out documents with copies in the served sources that set `held_out_copies: keep`."""
    held_out = {
        (name, split): DocumentIndex(files, split)
        for name, files in open_run.files.items()
        for split in train_first(files.manifest.splits)
        if split != "train"
    }
    keeping = (source for source in open_run.sources if open_run.recipe.sources[source.name].held_out_copies == "keep")
    used = (source for source in keeping if total.sources[source.name].served.rows)
    training = {source.name: source.index for source in used if isinstance(source.index, DocumentIndex)}
    return find_overlaps(held_out, training) if training else []


def _warnings(open_run: OpenRun, total: Period, overlaps: list[Overlap]) -> Iterator[str]:
    run = open_run.order
    for source in open_run.sources:
        part = total.sources[source.name]
        if not part.served.rows and total.end_step == run.steps:
            yield f'Source "{source.name}" gives no row in these steps. Raise its share or the steps, or remove it.'
        elif part.passes > MANY_PASSES and source.files is not None:
            remedy = "Shorten the run" if run.recipe.sources[source.name].share is None else "Lower its share"
            yield f'Source "{source.name}" is repeated: {part.passes:,.2f} passes. {remedy}, or add data.'
    starts = [stage.from_step for stage in run.stages]
    starts += [phase.step for phase in open_run.recipe.phases if not phase.shapes_order]  # these are no stages
    for start in starts:
        if start >= run.steps:
            yield f"The phase from step {start:,} never starts: the run has {run.steps:,} steps."
    for overlap in overlaps:
        where = ", ".join(f'{count:,} in "{name}"' for name, count in overlap.by_source.items())
        yield (
            f'Source "{overlap.source}": {overlap.trained_on:,} of {overlap.documents:,} {overlap.split} documents are '
            f"also training data ({where}). The first is {overlap.file}:{overlap.line}. "
            "To leave them out, remove held_out_copies: keep."
        )
