"""Matching the names of fields as people type them."""

import unicodedata
from collections.abc import Sequence


def loose(name: str) -> str:
    """The name without what does not count: letter case, outer spaces and the way accents are composed."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def wanted_columns(names: Sequence[str], wanted: frozenset[str] | None) -> list[str]:
    """The columns to read. If none is wanted, all of them, so that the error can list what there is."""
    keys = {loose(name) for name in wanted or ()}
    return [name for name in names if loose(str(name)) in keys] or list(names)
