"""Asks what to do with long documents, where dropping them by default would lose much."""

import numpy as np

from tokenloom.arrays import Array, slices
from tokenloom.errors import TokenloomError
from tokenloom.kinds.kind import SEQUENCES, Kind
from tokenloom.kinds.token_checks import MOST_LOST
from tokenloom.order.layout import LayoutContext, count_targets
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles


class TooMuchOverflow(TokenloomError):
    """The question, with what `show` needs to answer it for itself."""

    seq_len: int
    """The least that fits every document."""


def ask_about_overflow(kind: Kind, folder: StoreFiles, splits: list[str], setting: LayoutContext) -> None:
    """Raises if the documents of these splits that are too long hold over 1% of their targets."""
    seq_len = setting.seq_len

    def measure(allocate: object) -> dict[str, Array]:
        sums = np.zeros(4, np.int64)
        longest = 0
        for index in (DocumentIndex(folder, split) for split in splits):
            for documents in slices(index.count):
                starts, lengths = index.spans(documents)
                targets = count_targets(index, starts, lengths - 1)
                inputs = kind.row_lengths(index, documents) - 1
                long = inputs > seq_len
                sums += long.sum(), len(documents), targets[long].sum(), targets.sum()
                longest = max(longest, int(inputs.max()))
        return {"overflow": np.append(sums, longest)}

    what = ["overflow", seq_len, [folder.manifest.splits[split].fingerprint for split in splits]]
    long, documents, lost, targets, longest = setting.cached(what, measure)["overflow"][:].tolist()
    if lost > MOST_LOST * targets:
        split = (
            "overflow: split goes on in another row, without what came before; " if kind.batches == SEQUENCES else ""
        )
        error = TooMuchOverflow(
            f'Source "{setting.name}": {long:,} of {documents:,} {kind.display.documents} are longer than '
            f"seq_len ({seq_len}), and hold {lost / targets:.1%} of its targets. seq_len: {longest} fits them all. Or "
            f"say what to do with them: overflow: truncate keeps their start; {split}overflow: drop leaves them out."
        )
        error.seq_len = longest
        raise error
