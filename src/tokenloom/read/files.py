"""From the paths, globs, folders and URLs that a recipe names to the files of each split."""

import glob
import itertools
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.read import split_names
from tokenloom.read.inputs import InputFile, ReadOptions, named_type
from tokenloom.splits import SPLIT_NAMES, train_first
from tokenloom.storage.urls import is_url, shown

if TYPE_CHECKING:
    from tokenloom.storage.listing import Listing

T = TypeVar("T")
_NOTE = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notice|citation)(\.(txt|md|markdown|rst|cff))?)"
    r"|(README|LICEN[CS]E)[-_.][\w.-]*(?<!\.csv)(?<!\.tsv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"
    r"|dataset_infos?\.json"
)
_LITTER = re.compile(r"_SUCCESS|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")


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
    root = os.path.abspath(base)
    any_type = options is not None and options.format is not None
    groups: list[tuple[str | None, str | Sequence[str]]] = (
        [(SPLIT_NAMES.get(split, split), entries) for split, entries in files.items()]
        if isinstance(files, Mapping)
        else [(None, files)]
    )
    if not groups or not all(entries for _, entries in groups):
        raise TokenloomError("files: nothing is listed. Give a path, a glob or a folder.")
    listed = [
        (given, _without_file_scheme(os.path.expanduser(written)))
        for given, entries in groups
        for written in ([entries] if isinstance(entries, str | os.PathLike) else entries)
    ]
    remote = _look_up([entry for _, entry in listed if is_url(entry)])
    found: dict[str, tuple[str, InputFile]] = {}
    for given, entry in listed:
        if entry in remote:
            matches = list(_objects(entry, remote[entry], any_type, notes))
        else:
            matches = list(_files(entry, root, any_type, notes))
        splits = [given or "train"] * len(matches)
        if not given and matches[0][2]:
            paths, names = [inside for _, _, inside in matches], [file.name for _, file, _ in matches]
            splits = split_names.in_folder(paths, names, of_records)
        for (place, file, _), split in zip(matches, splits, strict=True):
            earlier, _ = found.setdefault(place, (split, file))
            if earlier != split:
                raise TokenloomError(f"{file.name} is in both {earlier} and {split}. List it under one split only.")
    result: dict[str, list[InputFile]] = {}
    for path in sorted(found, key=os.fsencode):
        split, file = found[path]
        result.setdefault(split, []).append(file)
    if not isinstance(files, Mapping) and (len(listed) > 1 or not matches[0][2]):
        split_names.refuse_mixed([file.name for file in result.get("train", ())], of_records)
    return {split: result[split] for split in train_first(result)}


def _without_file_scheme(entry: str) -> str:
    return entry.removeprefix("file://")


def _look_up(urls: list[str]) -> dict[str, "Listing"]:
    if not urls:
        return {}
    from tokenloom.storage.listing import find_objects

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(urls, pool.map(find_objects, urls), strict=True))


def _files(entry: str, root: str, any_type: bool, notes: list[str]) -> Iterator[tuple[str, InputFile, str]]:
    """Each file with what it is sorted by, and its path inside the entry where that is a folder."""
    left_out: list[str] = []
    for path, inside in _expand(entry, root, any_type, left_out):
        relative = _relative(path, root).replace(os.sep, "/")
        name = path.replace(os.sep, "/") if os.path.isabs(entry) else relative
        yield relative, InputFile(path, name, _size(path, name)), inside.replace(os.sep, "/")
    notes += sorted(path if os.path.isabs(entry) else _relative(path, root) for path in left_out)


def _relative(path: str, folder: str) -> str:
    """Of two absolute, normal paths. `relpath` alone takes a third of the time to list many files."""
    return path[len(folder) + 1 :] if path.startswith(folder + os.sep) else os.path.relpath(path, folder)


def _objects(url: str, found: "Listing", any_type: bool, notes: list[str]) -> Iterator[tuple[str, InputFile, str]]:
    """As `_files`, by the same rules."""
    from tokenloom.storage.web import lasting

    objects = found.objects
    if found.how == "glob":
        objects = _without_notes(objects, [remote.name for remote, _ in objects], notes) or objects
    elif found.how != "object":
        objects = [pair for pair in objects if all(map(_is_visible, filter(None, pair[1].split("/"))))]
        objects = [pair for pair in objects if not any(map(_NOTE.fullmatch, pair[1].split("/")[:-1]))]
        objects = _without_notes(objects, [remote.name for remote, _ in objects], notes)
        unknown = [inside for _, inside in objects if not (any_type or named_type(inside)[0])]
        objects = [pair for pair in objects if any_type or named_type(pair[1])[0]]
        _report_unknown(shown(url), unknown, bool(objects))
    for remote, inside in objects:
        place = lasting(url) if url.lower().startswith("http") else remote.name
        file = InputFile(remote.name, remote.name, remote.size or 0, remote)
        yield place, file, inside if found.how == "folder" else ""


def _is_visible(name: str) -> bool:
    return name[0] != "." and not _LITTER.fullmatch(name)


def _without_notes(items: list[T], paths: list[str], notes: list[str]) -> list[T]:
    """The items whose paths are data. If there are any, the paths of the notes among the rest go to `notes`."""
    names = list(map(os.path.basename, paths))
    is_note = [bool(_NOTE.fullmatch(name)) for name in names]
    data = [
        item for item, name, note in zip(items, names, is_note, strict=True) if not (note or _LITTER.fullmatch(name))
    ]
    if data:
        notes += itertools.compress(paths, is_note)
    return data


def _expand(entry: str, root: str, any_type: bool, notes: list[str]) -> list[tuple[str, str]]:
    """Each file's absolute path and, where the entry is a folder, its path inside that folder."""
    path = os.path.abspath(os.path.join(root, entry))
    if os.path.isdir(path):
        return [(file, _relative(file, path)) for file in _folder_files([path], entry, any_type, notes)]
    if os.path.lexists(path):
        return [(path, "")]
    looked = "" if os.path.isabs(entry) else f" in {root}"
    if not re.search(r"[*?[]", entry):
        raise TokenloomError(f"{entry}: no such file or folder{looked}. Check the path.")
    matches = {os.path.abspath(os.path.join(root, match)) for match in glob.glob(entry, root_dir=root, recursive=True)}
    if not matches:
        raise TokenloomError(f"{entry}: this glob matches nothing{looked}. Check the pattern.")
    folders = {match for match in matches if os.path.isdir(match)}
    # A README is taken only by a pattern that is aimed at such files.
    data = _without_notes(files := list(matches - folders), files, notes)
    paths = data or (_folder_files(sorted(folders), entry, any_type, notes) if folders else list(matches))
    if data:
        _warn_of_unread_folders(entry, folders, matches)
    return [(path, "") for path in paths]


def _warn_of_unread_folders(entry: str, folders: set[str], matches: set[str]) -> None:
    entered = {os.path.dirname(match) for match in matches}
    if "**" not in entry and (left := sorted(os.path.basename(folder) for folder in folders - entered)):
        warnings.warn(
            f"{entry}: left out the folders that it matches ({_some(left)}). Use ** to read inside them.",
            TokenloomWarning,
            stacklevel=4,
        )


def _folder_files(folders: list[str], entry: str, any_type: bool, notes: list[str]) -> list[str]:
    known, unknown = [], []
    for folder in folders:
        paths = list(_walk(folder, frozenset()))
        for path in _without_notes(paths, paths, notes):
            if any_type or named_type(path)[0]:
                known.append(path)
            else:
                unknown.append(_relative(path, folder))
    _report_unknown(entry, unknown, bool(known))
    return known


def _report_unknown(entry: str, unknown: list[str], known: bool) -> None:
    advice = f"of unknown type ({_some(sorted(unknown))}). To read such files, set format."
    if not known:
        cause = f"holds only files {advice}" if unknown else "holds no data files. Check the path."
        raise TokenloomError(f"{entry}: the folder {cause}")
    if unknown:
        count = f"{len(unknown):,} file{'s' * (len(unknown) > 1)}"
        warnings.warn(f"{entry}: left out {count} {advice}", TokenloomWarning, stacklevel=6)


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if _is_visible(entry.name)]
        folders = {entry.path for entry in entries if entry.is_dir()}
    except OSError as error:
        raise TokenloomError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from None
    for entry in entries:
        if entry.path in folders and not _NOTE.fullmatch(entry.name):  # a folder of notes counts as one note
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path


def _size(path: str, name: str) -> int:
    try:
        status = os.stat(path)
    except OSError as error:
        raise TokenloomError(f"{name}: cannot be read ({error.strerror}). Check its link and permissions.") from None
    if not stat.S_ISREG(status.st_mode):
        raise TokenloomError(f"{name}: is a pipe or a device, which cannot be read twice. Save its data to a file.")
    return status.st_size


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
