"""The warnings that opening a store gives."""

import itertools
from collections.abc import Iterator

from tokenloom.recipe import Source
from tokenloom.store.store import Folder


def list_surprises(source: Source, folder: Folder) -> Iterator[str]:
    """What the store lacks or has changed, unasked. Said on every hit too, since another job may have made it."""
    counts = folder.manifest.counts
    if lost := counts.get("skipped", 0) + counts.get("dropped", 0):
        ((file, line, why),) = itertools.islice(folder.left_out(), 1)
        yield (
            f"{lost:,} of {counts['records']:,} records were left out. The first is {file}:{line}: "
            f"{why.rstrip('.')}. `tokenloom prepare --left-out` lists them all."
        )
    if changed := counts.get("changed"):
        ((file, line, why),) = itertools.islice(folder.left_out("changed"), 1)
        yield f"{changed:,} of {counts['records']:,} records are not kept whole. The first is {file}:{line}: {why}."
    if mended := counts.get("mended"):
        yield f"{mended:,} of {counts['records']:,} records hold half of a surrogate pair, which is read as U+FFFD."
    if source.tokens and source.tokens.separator is not None and counts["records"] == len(folder.manifest.files):
        yield f"separator: {source.tokens.separator} divides none of its files, so each is one document. Check the id."
    if source.sample and (documents := folder.manifest.splits["train"].documents) < source.sample:
        yield f"sample: {source.sample:,} is more than the {documents:,} documents of train, so it takes them all."
