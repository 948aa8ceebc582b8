"""A run's past: the settings and data that decided the steps before some step, under the names that messages use."""

import re
from collections.abc import Mapping
from typing import Any

from tokenloom.hashing import digest
from tokenloom.order.blanks import facts_before
from tokenloom.order.run import Run, Stretch
from tokenloom.order.schedule import ONE, POOL, Stage

# Entries that follow from the others. All names are saved, so they may not change.
GROUP = "bucket group"
ROWS_TAKEN = "rows taken (epochs, steps or drop_last)"
STARTS = "starts of epochs and phases"
STAIRS = "stairs of a ramp (its start, or a phase that ends it)"
DATA = "data of"
"""Starts the name of the entry with a source's fingerprint."""
_SETTINGS = ("seq_len", "seed", "shuffle", "bucket")

Facts = dict[str, dict[str, Any]]
"""The entries of each source, by its name."""


def past(run: Run, facts: Facts, step: int) -> dict[str, Any]:
    if not step:
        return {}
    recipe = run.recipe
    found: dict[str, Any] = {
        "seq_len": run.stages[0].length.seq_len,
        "seed": run.seed,
        "shuffle": recipe.shuffle,
        "bucket": recipe.bucket,
    }
    for name in run.sources_served(step):
        found |= {f'{fact} of source "{name}"': value for fact, value in facts_before(facts[name], step).items()}
    return found | past_since(run, run.anchor.step if run.anchor else 0, step)


def past_since(run: Run, first: int, step: int) -> dict[str, Any]:
    """The entries about the phases of steps first:step. What holds at `first` stands for all earlier ones."""
    found: dict[str, Any] = {}
    has_parts = any(map(run.all_streams.has_parts, run.sources_served(step)))
    if first:
        found |= _length(run.stretch(first - 1).stage, f" before step {first}", has_parts)
    if first == step:
        return found
    if first:
        found[f"shares at step {first}"] = _shares(run.stretch(first).shares)
        found[f"batch_size at step {first}"] = run.stretch(first).batch_size
    for before, stage in zip([None, *run.stages], run.stages, strict=False):
        if stage.from_step >= step or stage.from_step < first:
            continue
        since = f" from step {stage.from_step}" if stage.from_step else ""
        if not first or stage.from_step > first:
            found[f"batch_size{since}"] = stage.batch_size
            found[f"shares{since}"] = _shares(stage.shares)
        if stage.ramps:
            found[f"ramp{since}"] = dict(stage.ramps)
        if stage.restart:
            found[f"restart{since}"] = True
        if before is None or stage.length != before.length:
            found |= _length(stage, since, has_parts)
        if before is not None and stage.pool != before.pool:
            found[f"new in the pool{since}"] = [name for name in stage.pool if name not in before.pool]
    number = run.stretch_number(step - 1)
    begun = run.stretches[run.stretch_number(first) if first else 0 : number + 1]
    if any(len(stretch.shares) > 1 for stretch in begun):
        found["share_of"] = run.recipe.share_of
    if ramped := [stretch for stretch in begun if _is_on_a_ramp(stretch)]:
        found |= _stairs(run, ramped)
    stretch = run.stretches[number]
    found[ROWS_TAKEN] = stretch.row_at(step)
    if run.recipe.bucket:
        found[STARTS] = digest([earlier.first for earlier in begun])
        group = run.group(step - 1)
        found[GROUP] = [group.start, group.stop, stretch.row_at(group.stop)]
    return found


def _is_on_a_ramp(stretch: Stretch) -> bool:
    return (stretch.batch_size, stretch.shares) != (stretch.stage.batch_size, stretch.stage.shares)


def _stairs(run: Run, ramped: list[Stretch]) -> dict[str, Any]:
    """A stage has only the values at which its ramps end. These entries stand for the way there."""
    found: dict[str, Any] = {STAIRS: digest([[one.first, one.batch_size, _shares(one.shares)] for one in ramped])[:16]}
    start = ramped[0]
    if not start.first and start.batch_size != start.stage.batch_size:
        found["batch_size at the start of the first ramp"] = run.recipe.batch_size
    if not start.first and start.shares != start.stage.shares:
        found["shares on the first stair of the first ramp"] = _shares(start.shares)
    return found


def _shares(shares: dict[str, int]) -> dict[str, float]:
    return {name: share / ONE for name, share in shares.items() if name != POOL}


def _length(stage: Stage, since: str, has_parts: bool) -> dict[str, int]:
    found = {f"seq_len{since}": stage.length.seq_len}
    if has_parts and stage.length.max_seq_len != stage.length.seq_len:
        found[f"max_seq_len{since}"] = stage.length.max_seq_len
    return found


def source_of(entry: object) -> str | None:
    """The source that an entry is about."""
    found = re.fullmatch(r'[^"]* of source "(.*)"', str(entry), re.DOTALL)
    return found[1] if found else None


def without_phases(saved: Mapping[str, Any], gone: set[str]) -> dict[str, Any]:
    """The entries that `past_since` does not give, but for those of the sources that are gone."""
    return {name: value for name, value in saved.items() if name in _SETTINGS or source_of(name) not in {None, *gone}}
