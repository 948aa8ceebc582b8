"""Finds the stored documents that the entries of an `exclude` name. It reads their origins, and no token."""

import bisect
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tokenloom.arrays import Ints, groups
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.recipe import Recipe
from tokenloom.recipe.exclude_keys import Entry
from tokenloom.select.exclude_lists import NamedLines, read_entries
from tokenloom.select.file_names import FileNames, StoredFile, has_moved
from tokenloom.store.files import StoreFiles
from tokenloom.store.npy import Unusable

Named = dict[int, Ints]
"""Some documents of a store: for each shard that has any, their numbers in it, rising."""
_JSON = re.compile(r"\.json(\.\w+)?$", re.IGNORECASE)


def named_documents(
    items: Sequence[str | Entry], recipe: Recipe, stores: Mapping[str, StoreFiles], where: str
) -> dict[str, Named]:
    """The documents that an `exclude` names in each of these sources, whatever their splits.

    Raises if an entry names none in any of them. `where` says which `exclude` it is.
    """
    try:
        lists = read_entries(items, recipe.base)
        targets = _files_of(lists, recipe, stores, where)
        # 1. Look up all lines that are asked of each file at once.
        asked: dict[str, defaultdict[int, list[Ints]]] = {name: defaultdict(list) for name in stores}
        for entries, files in zip(lists, targets, strict=True):
            for file in files:
                asked[file.source][file.number].append(entries.lines)
        named = {}
        found = {}
        for name, lines in asked.items():
            named[name], found[name] = _look_up(stores[name], {n: np.concatenate(own) for n, own in lines.items()})
        # 2. Check that each entry gave a document.
        for entries, files in zip(lists, targets, strict=True):
            have = np.concatenate([found[file.source][file.number] for file in files])
            if len(missing := entries.lines[~np.isin(entries.lines, have)]):
                more = f" Nor do {len(missing) - 1:,} more lines of that file." if len(missing) > 1 else ""
                raise TokenloomError(
                    f"{entries.describe(int(missing[0]))} matches no document.{more} Give the line on which its "
                    "record starts, or remove the entry. `tokenloom find --record` says what is on a line."
                )
    except Unusable:  # a damaged store, which the caller may mend
        raise
    except TokenloomError as error:
        raise TokenloomError(f"{where}: {error}") from None
    return named


def _source_of(entries: NamedLines, recipe: Recipe) -> str | None:
    """The entries' source, or that of their group. A name that the recipe lacks says nothing: it may be an old one."""
    if entries.source is None or entries.source in recipe.sources:
        return entries.source
    grouped = (name for name, source in recipe.sources.items() if source.group_by)
    return next((name for name in grouped if entries.source.startswith(f"{name}/")), None)


def _files_of(
    lists: list[NamedLines], recipe: Recipe, stores: Mapping[str, StoreFiles], where: str
) -> list[list[StoredFile]]:
    """The stored files that each stands for."""
    names = FileNames(recipe, stores)
    targets = []
    spellings: defaultdict[StoredFile, set[str]] = defaultdict(set)
    moved = []
    for entries in lists:
        start = f"{entries.describe(int(entries.lines[0]))} matches no document."
        source = _source_of(entries, recipe)
        if source is not None and source not in stores:
            raise TokenloomError(f'{start} It is of source "{source}". Give that the same exclude, or remove it.')
        try:
            files, is_guess = names.find(entries.file, source, entries.folder)
        except TokenloomError as error:
            raise TokenloomError(f"{start} {error}") from None
        targets.append(files)
        spellings[files[0]].add(entries.file)
        if is_guess and has_moved(entries.file, files[0]):
            moved.append((entries, files[0]))
    # With 2023/a.jsonl gone from the recipe, its entries must not fall on 2024/a.jsonl.
    for entries, file in moved:
        if others := spellings[file] - {entries.file}:
            raise TokenloomError(
                f"{entries.describe(int(entries.lines[0]))} matches no document. The only file like it, {file.name}, "
                f"is also listed as {printable(min(others))}. If they are one file, spell them alike."
            )
    for entries, file in moved[:1]:
        more = f", and likewise {len(moved) - 1:,} more" if len(moved) > 1 else ""
        message = f"{where}: no source reads {entries.file}, so it is taken to have moved to {file.name}{more}."
        warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
    return targets


def _look_up(files: StoreFiles, lines: dict[int, Ints]) -> tuple[Named, dict[int, Ints]]:
    """The documents on these lines of each file, and for each file the line of each one that was found."""
    manifest = files.manifest
    firsts = sorted({entry.file for entry in manifest.shards})
    wanted = {firsts[bisect.bisect_right(firsts, file) - 1] for file in lines}
    named = {}
    found = {file: [np.zeros(0, np.int64)] for file in lines}
    totals = dict.fromkeys(lines, 0)
    for number, entry in enumerate(manifest.shards):
        if entry.file not in wanted or not entry.documents:
            continue
        origins = files.whole_shard(number).checked("origins")
        is_named = np.zeros(len(origins), bool)
        for file, at in groups(origins[:, 0] + entry.file):
            if file in lines:
                own = origins[at, 1] + entry.line
                is_named[at] = np.isin(own, lines[file])
                found[file].append(own[is_named[at]])
                totals[file] += len(own)
        if is_named.any():
            named[number] = np.flatnonzero(is_named)
    joined = {file: np.concatenate(parts) for file, parts in found.items()}
    for file, own in joined.items():
        is_one_line = 1 < len(own) == totals[file] and own.min() == own.max()
        if is_one_line and _JSON.search(manifest.files[file]) and manifest.counts["records"] > len(manifest.files):
            raise TokenloomError(
                f"{manifest.files[file]} has all its {len(own):,} documents on line {own[0]}, so a line cannot name "
                "one of them. Save it with a record on each line, and find them again."
            )
    return named, joined
