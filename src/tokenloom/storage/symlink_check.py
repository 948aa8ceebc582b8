"""Keeps a store that came from elsewhere from reaching outside its folder through links."""

import os
from pathlib import Path

from tokenloom.errors import TokenloomError


def require_inside(root: Path, *patterns: str) -> None:
    """Raises if a match of these, or anything under it, is a link that leaves the store, a pipe or a device."""
    for pattern in patterns:
        names = [path.relative_to(root).as_posix() for path in root.glob(pattern)] if "*" in pattern else [pattern]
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
