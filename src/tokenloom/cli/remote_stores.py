"""Tells whether a URL on the command line is a store, a folder of stores, or data."""

import re

from tokenloom.storage.locate import locate
from tokenloom.storage.location import Location
from tokenloom.storage.urls import Refused

# Globs and the names of data files are not worth a request.
_DATA = re.compile(r"(?i)[*?\[]|\.(n?d?jsonl?|parquet|[ct]sv|txt|md|gz|zstd?|bz2|xz|bin|idx|ds|npy)$")
_MOST_INNER = 100


def stores_at(text: str) -> list[Location]:
    """The stores at or directly under a location that cannot be looked into in place. `sources_at` finds the others."""
    url = locate(text)
    if url.mappable or url.counts_requests or _DATA.search(str(url)):
        return []
    if _is_store(url):
        return [url]
    try:
        inner = url.children()
    except Refused:
        return []
    if len(inner) > _MOST_INNER or any(_DATA.search(found.name) for found in inner):
        return []
    return list(filter(_is_store, inner))


def _is_store(url: Location) -> bool:
    """Whether it has one of our manifests. Other tools also write a manifest.json beside their data."""
    try:
        return bool(re.match(rb'\{"version":\d+,"checksum":', (url / "manifest.json").read_bytes()))
    except (FileNotFoundError, Refused):  # a signed URL opens only its own file; else the refusal comes again
        return False
