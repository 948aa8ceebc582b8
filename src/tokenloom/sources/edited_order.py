"""Makes the order of a run whose shares were set on the way, or from whose recipe sources were removed."""

from collections.abc import Iterable

from tokenloom.errors import TokenloomError, nearest
from tokenloom.order.history import History, stands_for
from tokenloom.order.layout import Layout
from tokenloom.order.run import Run
from tokenloom.order.streams import Streams
from tokenloom.recipe import Phase, Recipe


def strangers(phases: Iterable[Phase], recipe: Recipe) -> dict[str, int]:
    """The names in the phases of a recipe in steps that are no sources, and the step at which each one's share ends."""
    return {
        name: phase.step + int(phase.ramp) for phase in phases for name in phase.shares if name not in recipe.sources
    }


def edited_order(
    recipe: Recipe, edits: list[Phase], history: History, layouts: dict[str, Layout], streams: Streams
) -> Run:
    """The order with the `edits` among the recipe's phases. If a phase names a source that neither the recipe nor the
    history knows, the order refuses to serve."""
    phases = sorted([*recipe.phases, *edits], key=lambda phase: phase.step)
    for name in (name for edit in edits for name in edit.shares if name in recipe.sources):
        if recipe.sources[name].share is None:
            raise TokenloomError(f'set_shares: "{name}" is in the pool. Give it a share in the recipe, such as auto.')
    gone = strangers(phases, recipe)
    if history.anchor is not None:
        asked = {(phase.step, name): share for phase in phases for name, share in phase.shares.items() if name in gone}
        for (step, name), share in asked.items():
            if share and step >= history.anchor.step:
                raise TokenloomError(
                    f'"{name}" is no source of the recipe, and a phase or a call of set_shares gives it a share at '
                    f"step {step:,}. Keep the source, or make that share 0."
                )
    for number, phase in enumerate(phases) if gone else ():
        # With a share of 0 and not without one, since a phase that sets shares ends a ramp.
        shares = {name: 0 if name in gone else share for name, share in phase.shares.items()}
        phases[number] = phase.model_copy(update={"shares": shares})
    unknown = [name for name in gone if not any(stands_for(name, own) for own in history.removed)]
    first = history.anchor.step if history.anchor else max(gone.values(), default=0)
    order = Run(recipe.model_copy(update={"phases": tuple(phases)}), layouts, True, streams, history.anchor, first)
    if unknown:
        order.refusal = (
            f'phases: no source is named "{unknown[0]}". {nearest(unknown[0], recipe.sources):.300} If it was removed '
            "from a run under way, load that run's state first."
        )
    return order
