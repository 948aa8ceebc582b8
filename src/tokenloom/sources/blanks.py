"""Resolves each phase's `exclude` to the training documents that it blanks."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.errors import TokenloomWarning
from tokenloom.order.blanks import Blanks
from tokenloom.recipe import Phase, Recipe
from tokenloom.select.named_documents import Named, named_documents
from tokenloom.sources.open_source import OpenSource
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import DOCUMENTS, SHARD


def blanks_of(
    recipe: Recipe, phases: tuple[Phase, ...], ungrouped: Mapping[str, OpenSource], opened: Mapping[str, OpenSource]
) -> dict[str, Blanks]:
    """For each source or group that has blanked documents. `recipe` is the user's, and `opened` has the groups."""
    stores = {name: one.folder for name, one in ungrouped.items()}
    found: defaultdict[str, dict[int, Ints]] = defaultdict(dict)
    for phase in phases:
        if phase.exclude is None:
            continue
        where = f"phases: exclude from step {phase.step:,}"
        named = named_documents(phase.exclude, recipe, stores, where)
        total = sum(len(rows) for own in named.values() for rows in own.values())
        untrained = total
        for name, one in opened.items():
            if len(documents := _training_numbers(one.folder, named[one.group_of or name])):
                earlier = found[name].get(phase.step, documents[:0])  # `from` may fall on another's `from_step`
                found[name][phase.step] = np.concatenate([earlier, documents])
                untrained -= len(documents)
        if untrained:
            message = (
                f"{where}: {untrained:,} of its {total:,} documents are held out or removed, so they are not blanked. "
                "To take them out of a held-out split, set exclude on their source."
            )
            warnings.warn(message, TokenloomWarning, stacklevel=4)
    return {name: Blanks.of_phases(own) for name, own in found.items()}


def _training_numbers(files: StoreFiles, named: Named) -> Ints:
    """The numbers in the train split of those documents that it takes."""
    found = [np.zeros(0, np.int64)]
    if named and "train" in files.manifest.splits:
        extents = files.checked_extents("train")
        taken = files.taken("train")
        shards = np.ascontiguousarray(extents[:-1, SHARD])
        for shard, rows in named.items():
            flags = taken(shard)
            found.append(extents[np.searchsorted(shards, shard), DOCUMENTS] + bounds(flags)[rows[flags[rows]]])
    return np.concatenate(found)
