"""Finds the stored files that a name in an `exclude` stands for, also after the data was moved or made a store."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenloom.errors import TokenloomError, nearest, printable
from tokenloom.recipe import Recipe
from tokenloom.storage.urls import is_url
from tokenloom.store.files import StoreFiles


@dataclass(frozen=True)
class StoredFile:
    """A file in the manifest of a source's store."""

    source: str
    number: int
    name: str
    folder: Path | None
    """Where a relative name starts. None if the recipe does not read the file itself."""

    @property
    def path(self) -> str | None:
        return None if self.folder is None else _absolute(self.name, self.folder)


def _absolute(name: str, folder: Path) -> str:
    return name if is_url(name) else os.path.abspath(folder / os.path.expanduser(name))


def _parts(name: str) -> list[str]:
    """The components of a path or a URL, last first."""
    return [part for part in reversed(posixpath.normpath(name.replace("\\", "/")).split("/")) if part != ".."] or [""]


def _shared(one: str, other: str) -> int:
    """How many components two names have in common at their ends."""
    return len(os.path.commonprefix([_parts(one), _parts(other)]))  # noqa: RUF071 (of lists)


def has_moved(name: str, file: StoredFile) -> bool:
    """Whether the names lead through different folders, so that neither is just the end of the other."""
    return _shared(name, file.name) < min(len(_parts(name)), len(_parts(file.name)))


class FileNames:
    """The files of some sources, by their last components."""

    def __init__(self, recipe: Recipe, stores: Mapping[str, StoreFiles]) -> None:
        self._base = recipe.base
        self._stores = stores
        self._by_end: defaultdict[str, list[StoredFile]] = defaultdict(list)
        self._by_name: defaultdict[str, list[StoredFile]] = defaultdict(list)
        for name, files in stores.items():
            source = recipe.sources[name]
            folder = None
            if source.files is not None or source.tokens is not None:
                folder = recipe.folder_of("tokens" if source.files is None else "files", name)
            for number, file in enumerate(files.manifest.files):
                stored = StoredFile(name, number, file, folder)
                self._by_name[file].append(stored)
                self._by_end[_parts(file)[0]].append(stored)

    def find(self, name: str, source: str | None, folder: Path | None) -> tuple[list[StoredFile], bool]:
        """The files that a name stands for, and whether that is a guess from the ends of names.

        There are several only if several sources read one file. `source` narrows the search, and `folder` is one more
        place at which a relative name may start.
        """
        name = printable(name)
        # 1. Take the file of this very name, or else the one at this path.
        if same := [file for file in self._by_name.get(name, ()) if source in (None, file.source)]:
            return self._one_file(name, same), False
        alike = [file for file in self._by_end.get(_parts(name)[0], ()) if source in (None, file.source)]
        starts = dict.fromkeys(start for start in (self._base, folder, *(file.folder for file in alike)) if start)
        paths = [_absolute(name, start) for start in starts]
        for path in paths:
            if same := [file for file in alike if file.path == path]:
                return self._one_file(name, same), False
        # 2. Take the one whose name shares most of its end. A file that still lies at the named path must be a copy.
        sizes = {os.path.getsize(path) for path in paths if os.path.isfile(path)}
        alike = [file for file in alike if not sizes or _may_have_size(file, sizes)]
        if not alike:
            known = [
                file for own, files in self._stores.items() if source in (None, own) for file in files.manifest.files
            ]
            whose = "No source has" if source is None else f'Source "{source}" has not'
            raise TokenloomError(
                f"{whose} read this file. {nearest(name, known[:5000]) if known else '':.300}".rstrip()
            )
        most = max(_shared(name, file.name) for file in alike)
        return self._one_file(name, [file for file in alike if _shared(name, file.name) == most]), True

    def _one_file(self, name: str, files: list[StoredFile]) -> list[StoredFile]:
        """Raises unless all are one file. Two stores may each have been made from an a.jsonl of its own."""
        first = files[0]
        for other in files[1:]:
            if first.path is not None and first.path == other.path:
                continue
            if first.source != other.source:
                raise TokenloomError(
                    f'It may be {first.name} of source "{first.source}" or {other.name} of "{other.source}". Give '
                    'the entry a "source".'
                )
            if first.name == other.name:
                raise TokenloomError(
                    f'Source "{first.source}" joins several stores that each have a {first.name}. Give each of those '
                    "stores a source of its own."
                )
            raise TokenloomError(f"It may be {first.name} or {other.name}. Write one of those in place of {name}.")
        return files


def _may_have_size(file: StoredFile, sizes: set[int]) -> bool:
    path = file.path
    return path is None or not os.path.isfile(path) or os.path.getsize(path) in sizes
