"""Saves and restores a loader's state: its step, and the settings and data that decided the steps before it.

A recipe may be edited between runs as long as those earlier steps stay the same.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.order.run import Run
from tokenloom.order.schedule import ONE

VERSION = 1
# Entries of a state's "past" that follow from the others. Their names are saved, so they may not change.
_GROUP = "bucket group"
_ROWS_TAKEN = "rows taken (epochs, steps or drop_last)"
_STARTS = "starts of epochs and phases"
_DERIVED = (_GROUP, _ROWS_TAKEN, _STARTS)
_DATA = "data of"
"""Starts the name of the entry with a source's fingerprint."""


class PastChanged(TokenloomError):
    """The recipe or the data has changed in a way that would alter the steps before the state's."""


def data_of(state: object, source: str) -> object:
    """The start of the fingerprint that a state records for a source, if it has one."""
    saved = state.get("past") if isinstance(state, Mapping) else None
    return saved.get(f'{_DATA} source "{source}"') if isinstance(saved, Mapping) else None


def past(run: Run, facts: dict[str, dict[str, Any]], step: int) -> dict[str, Any]:
    """The settings and data that decided the steps before `step`, under the names that messages use for them.

    `facts` has the entries of each source, by its name.
    """
    if not step:
        return {}
    recipe = run.recipe
    number = run.stretch_number(step - 1)
    found: dict[str, Any] = {
        "seq_len": run.seq_len,
        "seed": run.seed,
        "shuffle": recipe.shuffle,
        "bucket": recipe.bucket,
    }
    begun = [stage for stage in run.stages if stage.from_step < step]
    served = {name for stage in begun for name in stage.shares}
    for stream in run.streams:
        for source in stream.sources.tolist() if stream.name in served else ():
            name = run.names[source]
            found |= {f'{fact} of source "{name}"': value for fact, value in facts[name].items()}
    for stage in begun:
        since = f" from step {stage.from_step}" if stage.from_step else ""
        found[f"batch_size{since}"] = stage.batch_size
        found[f"shares{since}"] = {name: share / ONE for name, share in stage.shares.items() if name}
        if len(stage.shares) > 1:
            found["share_of"] = recipe.share_of
    stretch = run.stretches[number]
    taken = (step - stretch.first) * stretch.batch_size
    found[_ROWS_TAKEN] = min(stretch.start + taken, stretch.stop)
    if recipe.bucket:
        found[_STARTS] = digest([earlier.first for earlier in run.stretches[: number + 1]])
        group = run.group(step - 1)
        rows = min(stretch.start + (group.stop - stretch.first) * stretch.batch_size, stretch.stop)
        found[_GROUP] = [group.start, group.stop, rows]
    return found


def save(run: Run, facts: dict[str, dict[str, Any]], split: str, step: int) -> dict[str, Any]:
    """The state at `step`, as JSON values."""
    state = {"version": VERSION, "order_version": run.recipe.order_version, "split": split, "step": step}
    return state | {"past": past(run, facts, step), "checksum": digest(state)[:16]}


def restore(run: Run, facts: dict[str, dict[str, Any]], split: str, state: object) -> int:
    """Checks a saved state against this run, and returns the step to go on from.

    Raises PastChanged if the steps before it would now differ, and TokenloomError for a state that cannot be used.
    """
    # 1. Check that it is an undamaged state of this split and order.
    remedy = "Pass what state_dict() returned, unchanged."
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise TokenloomError(f"This is not a loader's state. {remedy}")
    if state["version"] > VERSION:
        raise TokenloomError(
            f"The state has version {state['version']}, and this tokenloom reads {VERSION}. Upgrade it."
        )
    head = {name: state.get(name) for name in ("version", "order_version", "split", "step")}
    step = state.get("step")
    saved = state.get("past")
    sound = all(isinstance(value, int | str) for value in head.values()) and state.get("checksum") == digest(head)[:16]
    if not sound or not isinstance(saved, Mapping) or type(step) is not int or step < 0:
        raise TokenloomError(f"The state is damaged. {remedy} To go to a step of your choice, use seek(step).")
    for name, own in (("order_version", run.recipe.order_version), ("split", split)):
        if head[name] != own:
            raise TokenloomError(f"The state has {name} {head[name]!r}, and this loader {own!r}. Make them the same.")

    # 2. Compare what it recorded with what this run would record at the same step.
    now = past(run, facts, min(step, run.steps))
    changed = [name for name in {**now, **saved} if now.get(name) != saved.get(name)]
    # What follows from other changes, or from a run that is too short, is named only when it is all there is.
    derived = [name for name in changed if name in _DERIVED]
    causes = [name for name in changed if name not in derived]
    if step > run.steps and not causes:
        raise TokenloomError(f"The state is at step {step:,}, and the run has {run.steps:,}. Raise epochs or steps.")
    if changed == [_GROUP] and isinstance(group := saved.get(_GROUP), list) and len(group) == 3:
        raise TokenloomError(
            f"The recipe changes the bucket group that began at step {group[0]}, and the state is at step {step}. "
            f"The first step at which an edit can take effect is {group[1]}."
        )
    if changed:
        listed = "; ".join(_describe_change(name, saved.get(name), now.get(name)) for name in (causes or derived)[:6])
        raise PastChanged(
            f"The state is at step {step:,}, and what shaped the steps before it has changed: {listed}. Undo that, "
            "and put changes in a phase that starts later. To go on regardless, use seek(step)."
        )
    return step


def _describe_change(name: object, old: object, new: object) -> str:
    """Describes one changed entry. Hashes mean nothing to a user, so their values are left out."""
    if name == _STARTS or str(name).startswith(_DATA):
        return f"the {name} " + ("is new" if old is None else "is gone" if new is None else "changed")
    old, new = ("unset" if value is None else json.dumps(value, default=repr)[:200] for value in (old, new))
    return f"{name} was {old} and is {new}"
