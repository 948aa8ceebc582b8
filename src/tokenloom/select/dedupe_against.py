"""dedupe_against: removes from a source's training files what other sources have."""

import graphlib

from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe import Recipe
from tokenloom.recipe.selection_keys import AgainstKeys
from tokenloom.select.copies.documents import Documents, Search
from tokenloom.select.copies.selection import CopySelection, training_files
from tokenloom.select.near_copies import ask_about_loss
from tokenloom.select.selection import Removal, Scope


def source_order(recipe: Recipe) -> list[str]:
    """All sources, each after those of its `dedupe_against`, or else by name. Raises if there is no such order."""
    against = {name: AgainstKeys.read(source).dedupe_against or () for name, source in recipe.ordered()}
    for name, others in against.items():
        start = f'Source "{name}": dedupe_against'
        for other in others:
            if other not in against:
                raise TokenloomError(f'{start}: no source is named "{other}". {nearest(other, against):.300}')
            if other == name:
                raise TokenloomError(f"{start} names the source itself. To remove its own copies, set dedupe.")
            if recipe.sources[other].synthetic is not None:
                raise TokenloomError(f'{start}: "{other}" is synthetic, and has no documents. Remove it from the list.')
    sorter = graphlib.TopologicalSorter(against)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        circle = " against ".join(f'"{name}"' for name in reversed(error.args[1]))
        raise TokenloomError(
            f"dedupe_against leads in a circle: {circle}. Remove it from the source that should keep the copies."
        ) from None
    order: list[str] = []
    while ready := sorted(sorter.get_ready()):
        order += ready
        sorter.done(*ready)
    return order


class CopiesInOthers(CopySelection):
    """Copies have the same content or the same tokens. The other sources count with all their splits."""

    key = "dedupe_against"
    cause = "in_another_source"
    counts = ("in_another_source",)
    key_groups = (AgainstKeys,)

    def search(self, scope: Scope, split: str) -> Search | None:
        names = AgainstKeys.read(scope.source).dedupe_against
        own = training_files(scope, split)
        if not names or not own:
            return None
        splits = ((name, theirs) for name in names for theirs in sorted(scope.stores[name].manifest.splits))
        return Search(own, tuple(Documents(*one) for one in splits))

    def sentence(self, copy_of: str, source: str) -> str:
        return f'It is {copy_of}, which source "{source}" has.'

    def remedy(self, scope: Scope) -> str:
        return "The sources of its dedupe_against have them all. Remove the key, or the source."


class NearCopiesInOthers(CopiesInOthers):
    """Follows the exact search where the source has `dedupe: near`."""

    def search(self, scope: Scope, split: str) -> Search | None:
        near = scope.source.near
        exact = super().search(scope, split)
        return Search(exact.own, exact.others, near.threshold) if near and exact else None

    def review(self, scope: Scope, removal: Removal) -> str | None:
        ask_about_loss(scope, removal, "those of other sources")
        return super().review(scope, removal)
