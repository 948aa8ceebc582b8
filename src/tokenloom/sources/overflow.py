"""Makes the user choose an `overflow` where the default would lose many targets, and checks that `turns` can be."""

import numpy as np

from tokenloom.arrays import Array, slices
from tokenloom.errors import TokenloomError
from tokenloom.kinds.kind import SEQUENCES, Kind
from tokenloom.kinds.token_checks import MOST_LOST
from tokenloom.order.layout import Documents, LayoutContext, count_targets
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles


class TooMuchOverflow(TokenloomError):
    """Too many targets lie in documents longer than seq_len. `show` catches it and retries with a larger one."""

    seq_len: int
    """The smallest seq_len that fits every document."""


def require_answer_ends(kind: Kind, documents: Documents) -> None:
    """Raises unless `overflow: turns` can cut these documents."""
    if not kind.has_turns:
        raise TokenloomError(
            f"overflow: turns cuts conversations after an answer, and this is kind: {kind.name}. Set overflow to "
            "truncate or drop."
        )
    if isinstance(documents, DocumentIndex) and documents.count and not documents.has_answer_ends:
        raise TokenloomError(
            "overflow: turns needs to know where answers end, and this store was prepared without it. Prepare the "
            "store again with overflow: turns, or set overflow to truncate or drop."
        )


def ask_about_overflow(kind: Kind, files: StoreFiles, splits: list[str], context: LayoutContext) -> None:
    """Raises if the documents of these splits that are too long hold over 1% of their targets."""
    seq_len = context.seq_len

    def measure(allocate: object) -> dict[str, Array]:
        sums = np.zeros(4, np.int64)
        longest = 0
        for index in (DocumentIndex(files, split) for split in splits):
            for documents in slices(index.count):
                starts, lengths = index.spans(documents)
                targets = count_targets(index, starts, lengths - 1)
                inputs = kind.row_lengths(index, documents) - 1
                long = inputs > seq_len
                sums += long.sum(), len(documents), targets[long].sum(), targets.sum()
                longest = max(longest, int(inputs.max()))
        return {"overflow": np.append(sums, longest)}

    cache_key = ["overflow", seq_len, [files.manifest.splits[split].fingerprint for split in splits]]
    long, documents, lost, targets, longest = context.cached(cache_key, measure)["overflow"][:].tolist()
    if lost > MOST_LOST * targets:
        split = ""
        if kind.batches == SEQUENCES:
            split = "overflow: split goes on in another row, without what came before; "
        turns = "overflow: turns cuts each after its last whole answer that fits; " if kind.has_turns else ""
        error = TooMuchOverflow(
            f'Source "{context.name}": {long:,} of {documents:,} {kind.display.documents} are longer than '
            f"seq_len ({seq_len}), and hold {lost / targets:.1%} of its targets. seq_len: {longest} fits them all. Or "
            f"say what to do with them: {turns}overflow: truncate keeps their start; {split}overflow: drop leaves "
            "them out."
        )
        error.seq_len = longest
        raise error
