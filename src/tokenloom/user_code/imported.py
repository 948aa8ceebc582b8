"""Keeps the user's modules that tokenloom has imported in step with their files.

Python imports a module once. Without this, a notebook would go on running a helper that has been edited, or the helper
of the same name from another project. Modules that the user's program imported itself are left alone.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path

from tokenloom.user_code.source_files import is_library_file

_added_folders: set[str] = set()
# The content of each source file when it was first seen, by who imported it.
_of_tokenloom: dict[Path, bytes] = {}
_of_the_program: dict[Path, bytes] = {}


def loaded_modules() -> dict[str, Path]:
    """The file of each of the user's modules in this process."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: Path(file).resolve()
        for name, file in files.items()
        if isinstance(file, str) and not is_library_file(file) and not name.startswith(("__", "tokenloom_user_"))
    }


def import_from(folders: Iterable[str], first: bool = False) -> None:
    """Lets modules be imported from these folders, rather than from those added earlier. With `first`, from any."""
    for folder in reversed(list(folders)):
        if folder in sys.path and folder not in _added_folders:
            continue
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        earlier = (place for place, entry in enumerate(sys.path) if entry in _added_folders)
        sys.path.insert(0 if first else next(earlier, len(sys.path)), folder)
        _added_folders.add(folder)
    importlib.invalidate_caches()
    _forget_stale_modules()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The modules that are first imported inside the block count as tokenloom's."""
    before = loaded_modules()
    try:
        yield
    finally:
        for name, path in loaded_modules().items():
            if name not in before:
                _of_tokenloom.setdefault(path, content_of(path) or b"")


def note_sources(sources: Mapping[Path, bytes]) -> list[Path]:
    """Notes a function's files. Returns those that the program has imported, and that have been edited since.

    One that is not loaded yet will be when the function runs, and so counts as tokenloom's.
    """
    loaded = set(loaded_modules().values())
    edited = []
    for path, content in sources.items():
        if path in loaded and path not in _of_tokenloom:
            if _of_the_program.setdefault(path, content) != content:
                edited.append(path)
        else:
            _of_tokenloom.setdefault(path, content)
    return edited


def content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _forget_stale_modules() -> None:
    """If one is stale, all are imported again, since the others may hold its functions."""
    if not _of_tokenloom:
        return
    ours = {name: path for name, path in loaded_modules().items() if path in _of_tokenloom}
    edited = [path for path, content in _of_tokenloom.items() if content_of(path) != content]
    if not edited and not any(_is_shadowed(name, path) for name, path in ours.items()):
        return
    for path in edited:  # a .pyc file can miss an edit made within the same second
        with contextlib.suppress(OSError, NotImplementedError):
            os.remove(importlib.util.cache_from_source(str(path)))
    for name in ours:
        del sys.modules[name]
        parent, _, child = name.rpartition(".")
        getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
    _of_tokenloom.clear()


def _is_shadowed(name: str, path: Path) -> bool:
    """Whether importing the module afresh would find another file."""
    spec = PathFinder.find_spec(name.partition(".")[0])
    if spec is None:
        return False
    places = list(spec.submodule_search_locations or [spec.origin or ""])
    return not path.is_relative_to(Path(places[0]).resolve())
