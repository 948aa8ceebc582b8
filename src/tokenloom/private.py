"""Strips local folders from the paths in stores and reports, which are passed on to other people."""

import os
import posixpath
import re
from collections.abc import Sequence

_LOCAL = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\.\.[/\\]")


def _is_local(name: str) -> bool:
    """Whether the name is a path that leads outside the recipe's folder: absolute, or starting with ~ or ".."."""
    return bool(_LOCAL.match(name))


def public_name(name: str) -> str:
    """A tokenizer's or a template's name without local folders: of a local path, only the last part."""
    return os.path.basename(name.rstrip("/\\")) if _is_local(name) else name


def public_names(names: Sequence[str]) -> list[str]:
    """File names without local folders. Local paths lose only the folders they share, so they still differ."""
    shared = os.path.commonprefix([name for name in names if _is_local(name)])  # noqa: RUF071 (cut at a slash below)
    cut = len(shared) - len(posixpath.basename(shared))
    if cut > 1:
        return [name[cut:] if _is_local(name) else name for name in names]
    # They share no folder, so each keeps only the one that it is in.
    return ["/".join(name.split("/")[-2:]).lstrip("/") if _is_local(name) else name for name in names]
