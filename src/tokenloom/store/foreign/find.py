"""From what `tokens` names to the files that hold the ids of each split."""

import glob
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.read import InputFile, ReadOptions, find_files
from tokenloom.read.split_names import refuse_mixed
from tokenloom.storage.locate import locate

_DATA = (".bin", ".ds", ".npy")
# The endings of files that stand for the one beside them.
_COMPANIONS = {".idx": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds", ".ds.loss": ".ds"}
# What the tools leave among their token files. The last two are Megatron's caches of its own order.
_LITTER = re.compile(
    r".*(\.(pkl|py|sh|txt|log|md|json|ya?ml|lock|csv\.gz)"
    r"|[-_](document|sample|shuffle|dataset)_index\.npy|_(doc|sample|shuffle)_idx\.npy)"
)
_ANY_TYPE = ReadOptions(format="text")


def find_token_files(
    files: str | Sequence[str] | Mapping[str, str | Sequence[str]], base: Path
) -> dict[str, list[InputFile]]:
    """As `find_files`, where a Megatron prefix or an index stands for its file of ids."""
    groups = list(files.items()) if isinstance(files, Mapping) else [(None, files)]
    if not groups or not all(entries for _, entries in groups):
        raise TokenloomError("tokens: nothing is listed. Give a path, a glob or a folder.")
    names: dict[str, list[str]] = {}
    for given, entries in groups:
        for entry in [entries] if isinstance(entries, str) else entries:
            for split, name in _expand(entry, given, base):
                names.setdefault(split, []).append(os.path.join(".", name))
    found = find_files(names, base, _ANY_TYPE)
    if not isinstance(files, Mapping | str):
        refuse_mixed([file.name for file in found.get("train", ())], of_records=True)
    return found


def _expand(entry: str, split: str | None, base: Path) -> list[tuple[str, str]]:
    """The (split, name) of each file of ids that one entry of `tokens` names."""
    locate(entry).as_path(
        "token files are read in place, so they cannot be at a URL. Download or mount them; or turn them into a store "
        "with `tokenloom prepare --out`, upload that, and name it under store."
    )
    written = os.path.expanduser(entry)
    if not os.path.isfile(base / written):
        if os.path.isfile(base / f"{written}.idx"):
            entry = f"{entry}.idx"
            written = f"{written}.idx"
        elif not glob.glob(written, root_dir=base, recursive=True) and not os.path.lexists(base / written):
            endings = [end for end in (".idx", ".bin") if glob.glob(written + end, root_dir=base, recursive=True)]
            entry += endings[0] if endings else ""
    listed = find_files(entry if split is None else {split: entry}, base, _ANY_TYPE)
    found = [(split, _data_name(file)) for split, files in listed.items() for file in files]
    if os.path.isfile(base / written):
        return found
    found = [(split, name) for split, name in found if not _LITTER.fullmatch(name)]
    known = [(split, name) for split, name in found if name.endswith(_DATA)]
    if not known and found and not os.path.isdir(base / written):  # a glob that is aimed at other endings
        return found
    advice = "To read files with other endings, name them with a glob."
    if not known:
        raise TokenloomError(f"{entry}: holds no token files (.bin, .idx, .ds or .npy). {advice}")
    if left := sorted(name for _, name in found if not name.endswith(_DATA)):
        message = f"{entry}: left out {len(left):,} of its files, such as {left[0]}. {advice}"
        warnings.warn(printable(message), TokenloomWarning, stacklevel=3)
    return known


def _data_name(file: InputFile) -> str:
    """The name of the file of ids that this file is, or belongs to."""
    for ending, data in _COMPANIONS.items():
        if file.name.endswith(ending):
            name = file.name.removesuffix(ending) + data
            if os.path.isfile(file.path.removesuffix(ending) + data):
                return name
            if ending in (".idx", ".ds.index"):
                raise TokenloomError(f"{file.name}: is an index, and {name} with its ids is missing. Put it back.")
    return file.name
