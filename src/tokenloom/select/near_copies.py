"""dedupe: near. Removes near-copies of earlier documents that are kept, and keeps those of held-out ones untrained."""

from tokenloom.errors import TokenloomError
from tokenloom.recipe import Source
from tokenloom.select.copies.documents import Documents, Search
from tokenloom.select.copies.selection import CopySelection, draws_holdout, training_files
from tokenloom.select.selection import Removal, Scope

_FEW = 100


def ask_about_loss(scope: Scope, removal: Removal, like: str) -> None:
    """Raises where the default threshold removes most of a split, not counting exact copies: it may be a template."""
    near = scope.source.near
    differing = removal.figures["differing"]
    distinct = removal.total - (removal.documents - differing)
    if near and not near.wrote("threshold") and differing > max(_FEW, distinct // 2):
        file, line, why = next(removal.selection.reasons(scope, removal))
        raise TokenloomError(
            f'Source "{scope.name}": {differing:,} of {distinct:,} {removal.split} documents would be removed as '
            f"near-copies of {like}, though they differ. The first is {file}:{line}: {why} To remove them, set "
            f"dedupe: {{threshold: {near.threshold}}}. If they only share a template or a long context, set a higher "
            "threshold, or dedupe: true."
        )


class NearCopies(CopySelection):
    """Acts on the training files. What `holdout` drew from them takes part, so no near-copies are left across it."""

    key = "dedupe"
    cause = "near_copy"
    counts = ("near_copies",)

    def search(self, scope: Scope, split: str) -> Search | None:
        near = scope.source.near
        own = training_files(scope, split)
        return Search(own, threshold=near.threshold) if near and own else None

    def reads_words(self, source: Source) -> bool:
        return source.near is not None

    def sentence(self, copy_of: str, source: str) -> str:
        return f"It is {copy_of}, which dedupe keeps."

    def review(self, scope: Scope, removal: Removal) -> str | None:
        ask_about_loss(scope, removal, "others")
        return super().review(scope, removal)


class NearCopiesInHeldOut(NearCopies):
    """Acts within each held-out split, on all sources, before any training document is compared with those."""

    by_source = False

    def search(self, scope: Scope, split: str) -> Search | None:
        near = scope.source.near
        return Search(_given(scope, split), threshold=near.threshold) if near and split != "train" else None


class NearCopiesOfHeldOut(CopySelection):
    """The training files lose the near-copies of what any source holds out."""

    key = "dedupe"
    cause = "held_out_near_copy"
    counts = ("held_out_near_copies",)

    def search(self, scope: Scope, split: str) -> Search | None:
        near = scope.source.near
        own = training_files(scope, split)
        if not near or not own or scope.source.held_out_copies == "keep":
            return None
        others = tuple(
            _given(scope, held_out) if name == scope.name else Documents(name, held_out)
            for name in sorted(scope.stores)
            for held_out in sorted(scope.stores[name].manifest.splits.keys() - {"train"})
        )
        return Search(own, others, near.threshold) if others else None

    def sentence(self, copy_of: str, source: str) -> str:
        return f'It is {copy_of}, which source "{source}" holds out.'

    def review(self, scope: Scope, removal: Removal) -> str | None:
        ask_about_loss(scope, removal, "held-out ones")
        return (
            f"{removal.documents:,} of {removal.total:,} {removal.split} documents are near-copies of held-out ones, "
            f"so they are left out. The first is {removal.file}:{removal.line}."
        )

    def remedy(self, scope: Scope) -> str:
        return "Each is a near-copy of a held-out document. Check the files of each split, or raise dedupe's threshold."


def _given(scope: Scope, split: str) -> Documents:
    """The documents of one of the source's held-out splits that `NearCopies` does not judge."""
    return Documents(scope.name, split, without_drawn=split == "validation" and draws_holdout(scope, scope.name))
