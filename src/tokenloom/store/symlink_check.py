"""Keeps a store that came from elsewhere to its own folder. Names are the manifest's concern; these are the links."""

import os
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.storage.remote_folder import Place


def require_inside(root: Place, *names: str) -> None:
    """Raises if one of these, or anything under it, is a link that leaves the store, a pipe or a device."""
    if isinstance(root, Path):
        for name in names:
            parts = name.split("/")
            for depth in range(1, len(parts)):
                _require_one(root, os.path.join(root, *parts[:depth]))
            _require_all(root, os.path.join(root, name), 2)


def _require_all(root: Path, path: str, depth: int) -> None:
    """No file of a store lies deeper than `depth`, and so a loop of links ends."""
    _require_one(root, path)
    try:
        entries = list(os.scandir(path)) if depth else []
    except OSError:  # a file, or something that its reader will name
        return
    for entry in entries:
        if not entry.is_file(follow_symlinks=False):
            _require_all(root, entry.path, depth - 1)


def _require_one(root: Path, path: str) -> None:
    if os.path.islink(path) and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise TokenloomError(
            f"{path}: is a link that leads outside its store. If you trust it, copy the store with `cp -rL`."
        )
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise TokenloomError(f"{path}: is not a regular file. Copy the store again.")
