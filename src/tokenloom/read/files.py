"""From the paths, globs, folders and URLs that a recipe names to the files of each split."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.read import split_names
from tokenloom.read.inputs import ReadOptions, named_type
from tokenloom.splits import SPLIT_NAMES, train_first
from tokenloom.storage.input_file import InputFile
from tokenloom.storage.listing import Listing, Match, NameRules, list_files

_NOTE = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notice|citation)(\.(txt|md|markdown|rst|cff))?)"
    r"|(README|LICEN[CS]E)[-_.][\w.-]*(?<!\.csv)(?<!\.tsv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"
    r"|dataset_infos?\.json"
)
_LITTER = re.compile(r"_SUCCESS|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")
_RULES = NameRules(
    is_visible=lambda name: name[0] != "." and not _LITTER.fullmatch(name),
    is_entered=lambda name: not _NOTE.fullmatch(name),  # a folder of notes counts as one note
    is_data=lambda name: not (_NOTE.fullmatch(name) or _LITTER.fullmatch(name)),
)


def find_files(
    files: str | Sequence[str] | Mapping[str, str | Sequence[str]],
    base: Path,
    options: ReadOptions | None = None,
    notes: list[str] | None = None,
) -> dict[str, list[InputFile]]:
    """The files of each split, each once, in the byte order of their paths relative to `base`.

    Where `options` sets a format, a folder gives all its files, whatever their names end in. The names of files that
    are taken for notes, such as a README, are added to `notes`.
    """
    notes = [] if notes is None else notes
    of_records = options is not None and options.format not in (None, "text")
    any_type = options is not None and options.format is not None
    groups: list[tuple[str | None, str | Sequence[str]]] = (
        [(SPLIT_NAMES.get(split, split), entries) for split, entries in files.items()]
        if isinstance(files, Mapping)
        else [(None, files)]
    )
    if not groups or not all(entries for _, entries in groups):
        raise TokenloomError("files: nothing is listed. Give a path, a glob or a folder.")
    patterns = [
        (given, os.fspath(written))
        for given, entries in groups
        for written in ([entries] if isinstance(entries, str | os.PathLike) else entries)
    ]
    listings = list_files([pattern for _, pattern in patterns], os.path.abspath(base), _RULES)
    found: dict[str, tuple[str, InputFile]] = {}
    for (given, _), listing in zip(patterns, listings, strict=True):
        matches = _data_files(listing, any_type, notes)
        splits = [given or "train"] * len(matches)
        if not given and listing.kind == "folder":
            paths = [match.inside for match in matches]
            splits = split_names.in_folder(paths, [match.name for match in matches], of_records)
        for match, split in zip(matches, splits, strict=True):
            earlier, _ = found.setdefault(match.sort_key, (split, match.file()))
            if earlier != split:
                raise TokenloomError(f"{match.name} is in both {earlier} and {split}. List it under one split only.")
    result: dict[str, list[InputFile]] = {}
    for sort_key in sorted(found, key=os.fsencode):
        split, file = found[sort_key]
        result.setdefault(split, []).append(file)
    if not isinstance(files, Mapping) and (len(patterns) > 1 or listing.kind != "folder"):
        split_names.refuse_mixed([file.name for file in result.get("train", ())], of_records)
    return {split: result[split] for split in train_first(result)}


def _data_files(listing: Listing, any_type: bool, notes: list[str]) -> list[Match]:
    """The matches that are to be read. If there are any, the names of the notes among the rest go to `notes`."""
    if listing.kind == "file":
        return listing.matches
    data: list[Match] = []
    others: list[Match] = []
    for match in listing.matches:
        (data if _RULES.is_data(os.path.basename(match.name)) else others).append(match)
    if data:
        notes += sorted(match.name for match in others if _NOTE.fullmatch(os.path.basename(match.name)))
    if listing.kind != "glob of files":
        return _of_known_type(listing.pattern, data, any_type)
    if listing.skipped_folders:
        message = (
            f"left out the folders that it matches ({_some(listing.skipped_folders)}). Use ** to read inside them."
        )
        warnings.warn(f"{listing.pattern}: {message}", TokenloomWarning, stacklevel=3)
    return data or others  # a README is taken only by a pattern that is aimed at such files


def _of_known_type(pattern: str, matches: list[Match], any_type: bool) -> list[Match]:
    """Of the files found in folders, those whose format can be told. Warns of the rest."""
    known = []
    unknown = []
    for match in matches:
        if any_type or named_type(match.inside)[0]:
            known.append(match)
        else:
            unknown.append(match.inside)
    advice = f"of unknown type ({_some(sorted(unknown))}). To read such files, set format."
    if not known:
        cause = f"holds only files {advice}" if unknown else "holds no data files. Check the path."
        raise TokenloomError(f"{pattern}: the folder {cause}")
    if unknown:
        count = "1 file" if len(unknown) == 1 else f"{len(unknown):,} files"
        warnings.warn(f"{pattern}: left out {count} {advice}", TokenloomWarning, stacklevel=4)
    return known


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
