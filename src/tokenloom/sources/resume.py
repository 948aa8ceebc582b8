"""A saved state goes on as it recorded: in its order, and with the documents that it was training on."""

from collections.abc import Mapping

from tokenloom.order import state as states
from tokenloom.recipe import Recipe
from tokenloom.sources.open_run import OpenRun


def as_recorded(recipe: Recipe, open_run: OpenRun, state: object) -> Recipe:
    """The recipe with what the state settles, where it has not written that itself. Else the same object.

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
    """The sources that the state records as they are stored, and that this recipe narrows."""
    return [
        name
        for name, folder in open_run.files.items()
        if open_run.split in folder.narrowed
        and states.data_of(state, name) == folder.whole.manifest.splits[open_run.split].fingerprint[:16]
    ]


def hint_about_copies(open_run: OpenRun, state: object) -> str:
    if names := _with_copies(open_run, state):
        remedy = "To go on with them, set held_out_copies: keep."
        return f' Source "{names[0]}" has lost copies of held-out documents. {remedy}'
    return ""
