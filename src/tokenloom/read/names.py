"""Matching the names of fields as people type them."""

import functools
import re
import unicodedata
from collections.abc import Sequence


def loose(name: str) -> str:
    """The name in lower case and NFC, without outer spaces."""
    return unicodedata.normalize("NFC", name.strip().casefold())


@functools.lru_cache(4096)
def squashed(name: object) -> str:
    """The `loose` name without spaces, hyphens and underscores, so that `system_prompt` equals `systemPrompt`."""
    return re.sub(r"[\s_-]+", "", loose(str(name)))


def wanted_columns(names: Sequence[str], wanted: frozenset[str] | None) -> list[str]:
    """The columns to read. If none is wanted, all of them, so that the error can list what there is."""
    keys = {squashed(name) for name in wanted or ()}
    return [name for name in names if squashed(name) in keys] or list(names)
