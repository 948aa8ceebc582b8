"""Adjusts a recipe to a saved state, so that a run resumes in its recorded order and with the same documents."""

import re
from collections.abc import Mapping

from tokenloom.order import state as states
from tokenloom.recipe import Recipe
from tokenloom.sources.old_fingerprints import as_in_state
from tokenloom.sources.open_run import OpenRun


def as_recorded(recipe: Recipe, open_run: OpenRun, state: object) -> Recipe:
    """The recipe with the state's `order_version` and `held_out_copies`, unless it sets those keys itself.

    Returns the same object if nothing changes.

    Runs of order 1 may have begun before copies of held-out documents were removed, and cannot lose them midway.
    """
    version = state.get("order_version") if isinstance(state, Mapping) else None
    if version not in (1, 2) or type(version) is not int:
        return recipe
    changes: dict[str, object] = {}
    if version != recipe.order_version and not recipe.wrote("order_version"):
        changes["order_version"] = version
    keeping = [name for name in _with_copies(open_run, state) if not recipe.sources[name].wrote("held_out_copies")]
    if version == 1 and keeping:
        kept = {name: recipe.sources[name].model_copy(update={"held_out_copies": "keep"}) for name in keeping}
        changes["sources"] = recipe.sources | kept
    return recipe.model_copy(update=changes) if changes else recipe


def _with_copies(open_run: OpenRun, state: object) -> list[str]:
    """The sources whose state was saved while they still had the copies of held-out documents that they now lose."""
    return [
        name
        for name, opened in open_run.ungrouped.items()
        for removal in opened.removals
        if (removal.selection.key, removal.split) == ("held_out_copies", open_run.split)
        and states.data_of(state, name) == as_in_state(open_run, state, name, removal.before)
    ]


def hint_about_copies(open_run: OpenRun, state: object) -> str:
    """A sentence to append to a state mismatch that removing held-out copies explains, or ""."""
    if names := _with_copies(open_run, state):
        remedy = "To go on with them, set held_out_copies: keep."
        return f' Source "{names[0]}" has lost copies of held-out documents. {remedy}'
    return ""


def hint_about_percentages(recipe: Recipe, error: states.PastChanged) -> str:
    """A sentence to append to a state mismatch in which a phase of a recipe with percentages has moved, or ""."""
    if not any(phase.from_part or isinstance(phase.ramp, str) for phase in recipe.phases):
        return ""
    had: dict[int, str] = {}
    has_moved = False
    for name, (old, new) in error.changes.items():
        found = re.match(r"(batch_size|ramp|exclude)(?: from step ([0-9]+))?(?:$| of source)", name)
        if not found or (found[1] != "ramp" and None not in (old, new)):
            continue
        has_moved = True
        step = int(found[2] or 0)
        if found[1] == "ramp" and isinstance(old, Mapping):
            had[step] = f"from_step: {step}, ramp: {old.get('shares') or old.get('batch_size')}"
        elif old is not None:
            had.setdefault(step, f"from_step: {step}")
    if not has_moved:
        return ""
    start = " A percentage moves with the length of the run, so write"
    if not had:
        return f"{start} a phase that has not begun with a from_step that is not before the state's."
    listed = " and ".join(f"{{{had[step]}}}" for step in sorted(had)[:6])
    return f"{start} the phases that have begun as they were: {listed}."
