"""Checks the key `weigh` against a source's kind and objective, and against the other sources."""

import warnings

from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.kinds.kind import SEQUENCES, Kind
from tokenloom.recipe import Source


def check_weigh(source: Source, kind: Kind) -> None:
    """Raises if the source has `weigh: documents`, and its batches could not apply it."""
    if source.weigh != "documents":
        return
    if kind.batches != SEQUENCES:
        raise TokenloomError(f"weigh: documents means nothing to kind: {kind.name}, whose rows count alike. Remove it.")
    if source.objective is not None:
        raise TokenloomError(
            f"weigh: documents divides by a document's stored targets, and objective: {source.objective['name']} "
            "draws others. Remove one of the two."
        )


def warn_of_mixed_weighing(sources: list[RunSource]) -> None:
    by_weighing = {source.weighs_documents: source.name for source in sources}
    if len(by_weighing) > 1:
        message = (
            f'A whole document of "{by_weighing[True]}", which has weigh: documents, counts as much as one target of '
            f'"{by_weighing[False]}". To weigh both alike, give them the same weigh.'
        )
        warnings.warn(printable(message), TokenloomWarning, stacklevel=4)
