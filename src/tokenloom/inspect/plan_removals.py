"""Lists what each selection has removed from each source, with examples.

All text here is the user's own and is not escaped. Whoever prints it does that.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np

from tokenloom.errors import TokenloomError
from tokenloom.inspect.plan_copies import Place, first_copies, held_out_twin
from tokenloom.inspect.plan_figures import Removed, RemovedExample
from tokenloom.select.dedupe import Dedupe
from tokenloom.select.held_out_copies import HeldOutCopies
from tokenloom.select.opened import scope_of
from tokenloom.select.selection import Removal
from tokenloom.select.table import SELECTIONS
from tokenloom.sources.open_run import OpenRun
from tokenloom.store.files import StoreFiles

_CHARACTERS = 300


def list_removals(open_run: OpenRun, examples: int) -> list[Removed]:
    """Each source's removals, in the order in which the selections act. Tokens are read only for the `examples`."""
    stores = open_run.ungrouped_files
    found: list[Removed] = []
    for name, one in open_run.ungrouped.items():
        lister = _Lister(open_run, name, stores, examples)
        found += lister.of_store()
        for number, removal in enumerate(one.removals):
            later = (own.before for own in one.removals[number + 1 :] if own.split == removal.split)
            found.append(lister.of_removal(removal, next(later, one.folder)))
    alike = itertools.groupby(found, lambda removed: (removed.source, removed.cause, removed.split))
    return [_as_one(list(own), examples) for _, own in alike]


def _as_one(parts: list[Removed], examples: int) -> Removed:
    """Joins consecutive removals with one cause, such as the exact and the near copies of another source."""
    if len(parts) == 1:
        return parts[0]
    in_turns = itertools.chain(*itertools.zip_longest(*(part.examples for part in parts)))
    return replace(
        parts[0],
        documents=sum(part.documents for part in parts),
        tokens=sum(part.tokens or 0 for part in parts),
        examples=[example for example in in_turns if example is not None][:examples],
    )


def in_words(removed: Removed) -> str:
    """What removed how much, as in "select: 12 of 400 train documents (3.00%), with 900 tokens"."""
    causes = {selection.cause for selection in SELECTIONS.values() if selection.key == removed.key}
    by = removed.key if len(causes) == 1 else f"{removed.key} ({removed.cause.replace('_', ' ')})"
    split = f"{removed.split} " if removed.split else ""
    part = removed.documents / removed.of_documents
    share = "under 0.01%" if part < 0.0001 else f"{part:.2%}"
    tokens = "" if removed.tokens is None else f", with {removed.tokens:,} tokens"
    return f"{by}: {removed.documents:,} of {removed.of_documents:,} {split}documents ({share}){tokens}"


def score_in_words(score: float) -> str:
    """Only a full match reads 1.00."""
    return f"score {score if score >= 1 else min(score, 0.99):.2f}"


class _Lister:
    """Describes the removals of one source."""

    def __init__(self, open_run: OpenRun, name: str, stores: dict[str, StoreFiles], examples: int) -> None:
        self._scope = scope_of(name, open_run.stores.recipe, stores)
        self._words = functools.cache(self._scope.words)
        self._most = examples

    def of_store(self) -> Iterator[Removed]:
        """What was removed when the store was made. It records counts alone, over all splits."""
        name = self._scope.name
        files = self._scope.stores[name].whole
        counted = files.manifest.counts
        # Selections that count under the same names are listed once.
        removing = {one.counts: one for one in SELECTIONS.values() if not one.moves_to}.values()
        counts = {selection: sum(counted.get(what, 0) for what in selection.counts) for selection in removing}
        left = sum(split.documents for split in files.manifest.splits.values()) + sum(counts.values())
        for selection, count in counts.items():
            if not count:
                continue
            pairs = first_copies(name, files, self._most) if isinstance(selection, Dedupe) and self._most else []
            yield Removed(
                source=name,
                key=selection.key,
                cause=selection.cause,
                split=None,
                documents=count,
                of_documents=left,
                tokens=None,
                examples=[self._example(copy, first, score=1.0) for copy, first in pairs],
            )
            left -= count

    def of_removal(self, removal: Removal, after: StoreFiles) -> Removed:
        """What a selection removed when the recipe was opened, which left the split as `after` has it."""
        left = after.manifest.splits.get(removal.split)
        return Removed(
            source=self._scope.name,
            key=removal.selection.key,
            cause=removal.selection.cause,
            split=removal.split,
            documents=removal.documents,
            of_documents=removal.total,
            tokens=removal.before.manifest.splits[removal.split].tokens - (left.tokens if left else 0),
            examples=self._examples(removal, after) if self._most else [],
        )

    def _examples(self, removal: Removal, after: StoreFiles) -> list[RemovedExample]:
        """The selection's own pairs, or else the first documents that it removed, each with the reason."""
        scope = self._scope
        selection = removal.selection
        if pairs := selection.examples(scope, removal, self._most):
            return [RemovedExample(**asdict(pair)) for pair in pairs]
        found = []
        for place in itertools.islice(self._removed(removal, after), self._most):
            twin = held_out_twin(scope.stores, place, removal.split) if isinstance(selection, HeldOutCopies) else None
            why = selection.explain(scope, removal, place.shard, place.row)
            found.append(self._example(place, twin, why=why))
        return found

    def _removed(self, removal: Removal, after: StoreFiles) -> Iterator[Place]:
        split = removal.split
        was_taken = removal.before.taken(split)
        is_taken = after.taken(split) if split in after.manifest.splits else None
        for shard in range(*removal.before.manifest.splits[split].shards):
            is_gone = was_taken(shard) if is_taken is None else was_taken(shard) & ~is_taken(shard)
            yield from (Place(self._scope.name, shard, int(row)) for row in np.flatnonzero(is_gone))

    def _example(
        self, place: Place, other: Place | None, score: float | None = None, why: str | None = None
    ) -> RemovedExample:
        file, line, text = self._quoted(place)
        other_file, other_line, other_text = self._quoted(other) if other else (None, None, None)
        return RemovedExample(
            file=file,
            line=line,
            text=text,
            other_file=other_file,
            other_line=other_line,
            other_text=other_text,
            score=score,
            why=why,
        )

    def _quoted(self, place: Place) -> tuple[str, int, str]:
        """A document's file, its line, and its start. That is empty where no tokenizer can decode it."""
        file, line = self._scope.stores[place.source].origin(place.shard, place.row)
        try:
            words = self._words(place.source)
        except TokenloomError:
            return file, line, ""
        return file, line, words.text(place.shard, place.row, _CHARACTERS)
