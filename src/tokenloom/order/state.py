"""Saves and restores a loader's state: its step, and the settings and data that decided the steps before it.

A recipe may be edited between runs as long as those earlier steps stay the same.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.order import history as histories
from tokenloom.order.history import History, SavedAnchor, stands_for
from tokenloom.order.past import (
    DATA,
    GROUP,
    ROWS_TAKEN,
    STAIRS,
    STARTS,
    Facts,
    past,
    past_since,
    source_of,
    without_phases,
)
from tokenloom.order.run import Run
from tokenloom.order.schedule import POOL

VERSION = 1
_DERIVED = (GROUP, ROWS_TAKEN, STARTS, STAIRS)


class PastChanged(TokenloomError):
    """The recipe or the data has changed in a way that would alter the steps before the state's."""

    changes: Mapping[str, tuple[Any, Any]] = {}
    """The saved and the present value of each entry that differs, with None for one that is unset."""


def data_of(state: object, source: str) -> object:
    """The start of the fingerprint that a state records for a source, if it has one."""
    saved = state.get("past") if isinstance(state, Mapping) else None
    return saved.get(f'{DATA} source "{source}"') if isinstance(saved, Mapping) else None


def save(run: Run, facts: Facts, split: str, step: int, history: History) -> dict[str, Any]:
    """The state at `step`, as JSON values."""
    head = {"version": VERSION, "order_version": run.recipe.order_version, "split": split, "step": step}
    state = head | {"past": past(run, facts, step), "checksum": digest(head)[:16]}
    recorded = histories.to_json(history, _anchors(run, step))
    return state | {"history": recorded} if recorded else state


def _anchors(run: Run, step: int) -> list[SavedAnchor]:
    """One where a stream last came to rest, and one at `step` itself, for a share that a resume sets to 0."""
    if run.by_epochs or not step or step < run.first:
        return []
    firsts = [run.last_rest(step)]
    if len(run.all_streams.members) > 1 and run.group(step - 1).stop == step:
        firsts.append(step)
    saved = []
    for first in dict.fromkeys(filter(None, firsts)):
        anchor = run.anchor_at(first)
        serving = {name for stretch in run.stretches_of(first, step) for name in stretch.shares}
        resting = (own.sources for name, own in anchor.standings.items() if name not in serving)
        at_rest = [source for sources in resting for source in sources] if first < step else []
        saved.append(SavedAnchor(anchor, at_rest, past_since(run, first, step)))
    return saved


def restore(
    run: Run, facts: Facts, split: str, state: object, following: Callable[[History], Run], ended: Mapping[str, int]
) -> tuple[int, History, Run]:
    """Checks a saved state against a run. Returns the step to go on from, the state's history, and the run with that.

    `following` gives the run with another history. `ended` has the step from which a phase leaves a name that is no
    source without a share. Raises PastChanged if the steps before the state's would now differ, and TokenloomError
    for a state that cannot be used.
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

    # 2. Take over its history. Where sources are gone, begin at an anchor after their last row.
    history, anchors = histories.from_json(state)
    gone = {name for name in map(source_of, saved) if name is not None and name not in facts}
    ends = ((edit.step + int(edit.ramp), edit.shares) for edit in history.edits)
    ended = {name: end for end, shares in ends for name, share in shares.items() if not share} | {**ended}
    if (gone or history.removed) and (chosen := _anchor_without(gone, anchors, step, ended)):
        history = replace(history, removed=tuple(sorted({*history.removed, *gone})), anchor=chosen.anchor)
        saved = without_phases(saved, gone) | chosen.past
    elif gone and any(name in gone for edit in history.edits for name in edit.shares):
        history = replace(history, edits=())  # so that the comparison names the source that is gone
    run = following(history)
    if run.refusal is not None and gone <= set(history.removed):
        raise TokenloomError(run.refusal)

    # 3. Compare what it recorded with what this run would record at the same step.
    _compare(saved, past(run, facts, min(step, run.steps)), step, run, any(one.anchor.step == step for one in anchors))
    return step, history, run


def _anchor_without(
    gone: set[str], anchors: list[SavedAnchor], step: int, ended: Mapping[str, int]
) -> SavedAnchor | None:
    """The first anchor after which none of these sources has had a share."""
    at_rest = {source for saved in anchors for source in saved.at_rest}
    for saved in anchors:
        shared = saved.anchor.standings.keys() - {POOL}
        ending_now = [name for name, end in ended.items() if end == saved.anchor.step == step]
        ending = {source for source in gone & shared if any(stands_for(name, source) for name in ending_now)}
        if gone <= at_rest | ending:
            return saved
    return None


def _compare(saved: Mapping[str, Any], now: dict[str, Any], step: int, run: Run, has_anchor: bool) -> None:
    """`has_anchor` says whether the state has the places of all streams at its own step."""
    steps = run.steps
    changed = [name for name in {**now, **saved} if now.get(name) != saved.get(name)]
    # What follows from other changes, or from a run that is too short, is named only when it is all there is.
    derived = [name for name in changed if name in _DERIVED]
    whole = {source_of(name) for name in saved.keys() ^ now.keys() if str(name).startswith(DATA)}
    causes = [name for name in changed if name not in derived]
    if whole:  # a source that is new or gone is named once, and not for each of its settings and shares
        causes = [name for name in causes if source_of(name) not in whole or str(name).startswith(DATA)]
        causes = [name for name in causes if not str(name).startswith("shares")]
    if step > steps and not causes:
        raise TokenloomError(
            f"The state is at step {step:,}, and the run has {steps:,}. Raise epochs, steps or total_tokens."
        )
    if changed == [GROUP] and isinstance(group := saved.get(GROUP), list) and len(group) == 3:
        raise TokenloomError(
            f"The recipe changes the bucket group that began at step {group[0]}, and the state is at step {step}. "
            f"The first step at which an edit can take effect is {group[1]}."
        )
    if changed:
        listed = "; ".join(_describe_change(name, saved.get(name), now.get(name)) for name in (causes or derived)[:6])
        hint = _hint_about_removal(causes, saved, now, step, has_anchor) or _hint(causes, saved, now, step, run)
        error = PastChanged(
            f"The state is at step {step:,}, and what shaped the steps before it has changed: {listed}. Undo that, "
            f"and put changes in a phase that starts later.{hint} To go on regardless, use seek(step)."
        )
        error.changes = {str(name): (saved.get(name), now.get(name)) for name in causes}
        raise error


def _describe_change(name: object, old: object, new: object) -> str:
    """Describes one changed entry. Hashes mean nothing to a user, so their values are left out."""
    if name == STAIRS:
        return f"the {name} changed"
    if name == STARTS or str(name).startswith(DATA):
        return f"the {name} " + ("is new" if old is None else "is gone" if new is None else "changed")
    old, new = ("unset" if value is None else json.dumps(value, default=repr)[:200] for value in (old, new))
    return f"{name} was {old} and is {new}"


def _hint(changed: list[str], saved: Mapping[str, Any], now: dict[str, Any], step: int, run: Run) -> str:
    """How to get what the edit was probably meant to do."""
    for name in map(str, changed):
        if name.startswith("max_seq_len") and saved.get(name, 0) < now.get(name, 0):
            return " A seq_len above the longest so far needs restart: true in its phase, and max_seq_len as it was."
        if name.startswith("max_seq_len") and any(str(entry).startswith("restart") for entry in saved):
            return f" Keep a phase with seq_len: {saved[name]}, which may start after the end of the run."
        if name.startswith("max_seq_len"):
            return f" Set max_seq_len: {saved[name]}."
        if name.startswith(DATA) and name not in saved:
            return f" To add a source, give it from_step: {step}."
    if run.recipe.max_passes is not None and any(str(name).startswith("shares") for name in changed):
        return (
            " With max_passes, auto shares depend on the length of the run. To change that, write those that have "
            f"begun as the numbers that they were, and set them to auto in a phase with from_step: {step}."
        )
    return ""


def _hint_about_removal(
    changed: list[str], saved: Mapping[str, Any], now: dict[str, Any], step: int, has_anchor: bool
) -> str:
    gone = [source_of(name) for name in changed if str(name).startswith(DATA) and name not in now]
    if not gone or any(name.startswith(DATA) and name not in saved for name in now):  # then it may have been renamed
        return ""
    shares = (value for name, value in saved.items() if str(name).startswith("shares") and isinstance(value, Mapping))
    if not any(gone[0] in own for own in shares):
        return f' "{gone[0]}" is in the pool, which no source can leave while it is served.'
    start = " A source with a share can be removed once a phase has set that to 0"
    if has_anchor:
        return f"{start}, from step {step} at the latest."
    return f"{start}, but not from this state. Go on with the source, and remove it from a state that is saved later."
