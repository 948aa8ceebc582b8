"""Replaces each source that has `group_by` by one source for each of its groups, named SOURCE/VALUE."""

from collections.abc import Mapping
from dataclasses import replace

from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe import Phase, Recipe
from tokenloom.select.grouping import groups_of
from tokenloom.select.opened import scope_of
from tokenloom.sources.open_source import OpenSource
from tokenloom.store.files import StoreFiles


def in_groups(recipe: Recipe, opened: dict[str, OpenSource], cache: Cache) -> tuple[Recipe, dict[str, OpenSource]]:
    """The recipe and its open stores, with groups in the place of their sources."""
    if not any(source.group_by for source in recipe.sources.values()):
        return recipe, opened
    stores = {name: one.folder for name, one in opened.items()}
    sources = dict(recipe.sources)
    opened = dict(opened)
    phases = recipe.phases
    for name, source in recipe.ordered():
        if source.group_by is None:
            continue
        groups = groups_of(scope_of(name, recipe, stores), cache)
        shares = _shares(name, source.share, groups)
        whole = opened.pop(name)
        del sources[name]
        for value, files in groups.items():
            if (own := f"{name}/{value}") in sources:
                raise TokenloomError(f'Source "{name}" has the group "{own}", which names another source. Rename that.')
            sources[own] = source.model_copy(update={"group_by": None, "share": shares.get(value)})
            opened[own] = replace(whole, folder=files, group_of=name)
        phases = tuple(_for_groups(phase, name, groups) for phase in phases)
    for own in (own for phase in phases for own in phase.shares):
        if own not in sources:
            raise TokenloomError(f'phases: no source is named "{own}". {nearest(own, sources):.300}')
        if sources[own].share is None:
            raise TokenloomError(f'phases: "{own}" is in the pool. Give it a share of its own, 0 if it starts later.')
    return recipe.model_copy(update={"sources": sources, "phases": phases}), opened


def _shares(name: str, share: float | Mapping[str, float] | None, groups: dict[str, StoreFiles]) -> dict[str, float]:
    """The share of each group that has one. One number is divided among them by their training tokens."""
    if share is None:
        return {}
    if isinstance(share, Mapping):
        for value in share.keys() - groups.keys():
            raise TokenloomError(f'Source "{name}": share: no group is "{value}". {nearest(value, groups):.300}')
        return dict(share)
    splits = {value: files.manifest.splits for value, files in groups.items()}
    tokens = {value: own["train"].tokens for value, own in splits.items() if "train" in own}
    return {value: share * count / sum(tokens.values()) for value, count in tokens.items()}


def _for_groups(phase: Phase, name: str, groups: dict[str, StoreFiles]) -> Phase:
    """A share for the whole source goes to its groups, but for those that the phase names too."""
    if name not in phase.shares:
        return phase
    divided = {f"{name}/{value}": share for value, share in _shares(name, phase.shares[name], groups).items()}
    others = {own: share for own, share in phase.shares.items() if own != name}
    return phase.model_copy(update={"shares": divided | others})
