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
    phases = tuple(for_groups(phase, opened) for phase in recipe.phases)
    for own, share in {own: share for phase in phases for own, share in phase.shares.items()}.items():
        if own not in sources and share:
            raise TokenloomError(f'phases: no source is named "{own}". {nearest(own, sources):.300}')
        if own in sources and sources[own].share is None:
            raise TokenloomError(f'phases: "{own}" is in the pool. Give it a share of its own, 0 if it starts later.')
    return recipe.model_copy(update={"sources": sources, "phases": phases}), opened


def _shares(
    name: str, share: float | str | Mapping[str, float | str] | None, groups: dict[str, StoreFiles]
) -> dict[str, float | str]:
    """The share of each group that has one. One number is divided among them by their training tokens."""
    if share is None:
        return {}
    if isinstance(share, Mapping):
        for value in share.keys() - groups.keys():
            raise TokenloomError(f'Source "{name}": share: no group is "{value}". {nearest(value, groups):.300}')
        return dict(share)
    splits = {value: files.manifest.splits for value, files in groups.items()}
    tokens = {value: own["train"].tokens for value, own in splits.items() if "train" in own}
    if isinstance(share, str):
        return dict.fromkeys(tokens, share)
    return {value: share * count / sum(tokens.values()) for value, count in tokens.items()}


def for_groups(phase: Phase, opened: dict[str, OpenSource]) -> Phase:
    """A share for a whole source goes to its groups, but for those that the phase names too."""
    divided: dict[str, float | str] = {}
    others = {}
    for name, share in phase.shares.items():
        groups = {own.removeprefix(f"{name}/"): one.folder for own, one in opened.items() if one.group_of == name}
        if groups:
            divided |= {f"{name}/{value}": own for value, own in _shares(name, share, groups).items()}
        else:
            others[name] = share
    return phase.model_copy(update={"shares": divided | others})
