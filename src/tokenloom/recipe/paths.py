"""Tells whether a path is a recipe, data or a store, and makes sources of the last two."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.recipe.keys import DATA_SOURCE, Recipe
from tokenloom.storage.locate import locate
from tokenloom.storage.location import NotLocal

_LARGEST_JSON_RECIPE = 1 << 20
_TOKEN_ENDINGS = (".bin", ".idx", ".ds", ".npy")
_DATA_ENDINGS = (
    *(".jsonl", ".ndjson", ".jsonlines", ".jl", ".parquet", ".pq", ".csv", ".tsv", ".tab"),
    *(".text", ".md", ".markdown", ".rst", ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"),
    *_TOKEN_ENDINGS,
)


def is_recipe(text: str, otherwise: bool) -> bool:
    """YAML is a recipe, and so is a small .json or .txt file that has a recipe's keys.

    `otherwise` is the answer for a file whose name tells nothing.
    """
    try:
        path = locate(text).as_path()
    except NotLocal:  # recipes are only read from a disk
        return False
    ending = path.suffix.lower()
    if ending in (".yaml", ".yml"):
        return True
    if os.path.isdir(path) or ending in _DATA_ENDINGS or (not os.path.exists(path) and re.search(r"[*?[]", text)):
        return False
    if ending not in (".json", ".txt"):
        return otherwise
    try:
        if path.stat().st_size > _LARGEST_JSON_RECIPE:
            return False
        content = path.read_bytes() if path.is_file() else b""
    except OSError:
        return otherwise
    try:
        keys = json.loads(content)
    except (ValueError, RecursionError):  # a recipe with a slip in it, or JSONL
        return bool(re.search(rb'(?m)^sources:|^\s*"sources"\s*:\s*\{', content)) and b"tokenizer" in content
    if not isinstance(keys, dict):
        return False
    sources = keys.get("sources")
    has_sources = isinstance(sources, dict) and all(isinstance(source, dict) for source in sources.values())
    return has_sources or 2 * len(keys.keys() & {*Recipe.all_fields(), "extends"}) > len(keys)


def _is_store(path: Path) -> bool:
    """Whether a folder is a store, even one that has lost its manifest or its shards."""
    parts = [(path / "manifest.json").is_file(), (path / "shards").is_dir(), (path / "tokenizers").is_dir()]
    return sum(parts) >= 2 and not (path / "stores").is_dir()


def sources_at(paths: list[str], remote_stores: dict[str, Any] | None = None) -> dict[str, Any]:
    """Data files together are one source, and each store is one more, as are `remote_stores`."""
    sources = dict(remote_stores or {})
    files = []
    for text in paths:
        path = Path(os.path.expanduser(text))
        inner = sorted(found for found in path.glob("[!.]*") if found.is_dir()) if os.path.isdir(path) else []
        stores = [path] if inner and _is_store(path) else list(filter(_is_store, inner))
        if not stores:
            files.append(text)
        for store in stores:
            name = store.resolve().name
            sources[str(store) if name in sources else name] = {"store": str(store)}
    if files and sources:
        raise TokenloomError(f"{files[0]} is not a store, and other paths are. To mix the two, write a recipe.")
    if files and all(text.endswith(_TOKEN_ENDINGS) or os.path.isfile(f"{text}.idx") for text in files):
        return {DATA_SOURCE: {"tokens": {"files": files}}}
    return sources or {DATA_SOURCE: {"files": files}}
