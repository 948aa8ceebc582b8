"""Keeps the folders of this machine out of what is passed on to others: stores and reports."""

import os
import posixpath
import re
from collections.abc import Sequence

_LOCAL = re.compile(r"[/\\~]|[A-Za-z]:[/\\]|\.\.[/\\]")


def _is_local(name: str) -> bool:
    """Whether it is a path that says where things are outside the recipe's folder."""
    return bool(_LOCAL.match(name))


def public_name(name: str) -> str:
    """Of a tokenizer or a template: the last part of such a path, and any other name as it is."""
    return os.path.basename(name.rstrip("/\\")) if _is_local(name) else name


def public_names(names: Sequence[str]) -> list[str]:
    """Of files: such paths without the folders that they share, so that they still differ."""
    shared = os.path.commonprefix([name for name in names if _is_local(name)])  # noqa: RUF071 (cut at a slash below)
    cut = len(shared) - len(posixpath.basename(shared))
    if cut > 1:
        return [name[cut:] if _is_local(name) else name for name in names]
    # They share no folder, so each keeps only the one that it is in.
    return ["/".join(name.split("/")[-2:]).lstrip("/") if _is_local(name) else name for name in names]
