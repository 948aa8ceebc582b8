"""From the paths, globs and folders that a recipe names to the files of each split."""

import glob
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.read.inputs import InputFile, ReadOptions, named_type

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "dev", "validation"), "validation")
_NOT_DATA = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notice|citation)(\.(txt|md|markdown|rst|cff))?)"
    r"|(README|LICEN[CS]E)[-_.][\w.-]*(?<!\.csv)(?<!\.tsv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"
    r"|dataset_infos?\.json|_SUCCESS|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
)


def find_files(
    files: str | Sequence[str] | Mapping[str, str | Sequence[str]], base: Path, options: ReadOptions | None = None
) -> dict[str, list[InputFile]]:
    """The files of each split, each once, in the byte order of their paths relative to `base`.

    Where `options` sets a format, a folder gives all its files, whatever their names end in.
    """
    root = os.path.abspath(base)
    any_type = options is not None and options.format is not None
    groups: list[tuple[str | None, str | Sequence[str]]] = (
        [(_SPLITS.get(split, split), entries) for split, entries in files.items()]
        if isinstance(files, Mapping)
        else [(None, files)]
    )
    if not groups or not all(entries for _, entries in groups):
        raise TokenloomError("files: nothing is listed. Give a path, a glob or a folder.")
    found: dict[str, tuple[str, InputFile]] = {}
    for given, entries in groups:
        for written in [entries] if isinstance(entries, str | os.PathLike) else entries:
            entry = os.path.expanduser(written)
            for path, inside in _expand(entry, root, any_type):
                name = (path if os.path.isabs(entry) else os.path.relpath(path, root)).replace(os.sep, "/")
                split = given or _marked_split(inside, name)
                earlier, _ = found.setdefault(path, (split, InputFile(path, name, _size(path, name))))
                if earlier != split:
                    raise TokenloomError(f"{name} is in both {earlier} and {split}. List it under one split only.")
    result: dict[str, list[InputFile]] = {}
    for path in sorted(found, key=lambda path: os.fsencode(os.path.relpath(path, root).replace(os.sep, "/"))):
        split, file = found[path]
        result.setdefault(split, []).append(file)
    return dict(sorted(result.items(), key=lambda item: (item[0] != "train", item[0])))


def _expand(entry: str, root: str, any_type: bool) -> list[tuple[str, str]]:
    """Each file's absolute path and, where the entry is a folder, its path inside that folder."""
    if re.match(r"\w\w+://", entry):
        raise TokenloomError(f"{entry}: URLs cannot be read. Download the files and give their path.")
    path = os.path.abspath(os.path.join(root, entry))
    if os.path.isdir(path):
        return [(file, os.path.relpath(file, path)) for file in _folder_files([path], entry, any_type)]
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
    data = [match for match in matches - folders if not _NOT_DATA.fullmatch(os.path.basename(match))]
    paths = data or (_folder_files(sorted(folders), entry, any_type) if folders else list(matches))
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


def _folder_files(folders: list[str], entry: str, any_type: bool) -> list[str]:
    known, unknown = [], []
    for folder in folders:
        for path in _walk(folder, frozenset()):
            if any_type or named_type(path)[0]:
                known.append(path)
            else:
                unknown.append(os.path.relpath(path, folder))
    advice = f"of unknown type ({_some(sorted(unknown))}). To read such files, set format."
    if not known:
        cause = f"holds only files {advice}" if unknown else "holds no data files. Check the path."
        raise TokenloomError(f"{entry}: the folder {cause}")
    if unknown:
        count = f"{len(unknown):,} file{'s' * (len(unknown) > 1)}"
        warnings.warn(f"{entry}: left out {count} {advice}", TokenloomWarning, stacklevel=4)
    return known


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if entry.name[0] != "." and not _NOT_DATA.fullmatch(entry.name)]
        folders = {entry.path for entry in entries if entry.is_dir()}
    except OSError as error:
        raise TokenloomError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions.") from None
    for entry in entries:
        if entry.path in folders:
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path


def _marked_split(inside: str, name: str) -> str:
    """The outermost mark decides, so train/test_cases.txt is for training."""
    for part in inside.lower().split(os.sep):
        marks = {_SPLITS[word] for word in re.split(r"[\W\d_]+", part) if word in _SPLITS}
        if len(marks) == 1:
            return marks.pop()
        if marks and part == os.path.basename(inside).lower():
            raise TokenloomError(
                f"{name}: the name marks both {' and '.join(sorted(marks))}. "
                "Rename it, or give the splits as a map: files: {train: ..., test: ...}."
            )
    return "train"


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
