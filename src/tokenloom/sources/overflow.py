"""Asks what to do with long documents, where dropping them by default would lose much."""

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.kinds.token_losses import MOST_LOST
from tokenloom.order.layout import Setting, count_targets
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles

_AT_ONCE = 1 << 16


class TooMuchOverflow(TokenloomError):
    seq_len: int
    """The least that fits every document."""


def ask_about_overflow(name: str, folder: StoreFiles, splits: list[str], setting: Setting) -> None:
    """Raises if the documents of these splits that are too long hold over 1% of their targets."""
    is_pairs, seq_len = folder.manifest.kind == "pairs", setting.seq_len

    def measure(allocate: object) -> dict[str, Array]:
        sums, longest = np.zeros(4, np.int64), 0
        for lookup in (DocumentIndex(folder, split) for split in splits):
            for first in range(0, lookup.count, _AT_ONCE):
                documents = np.arange(first, min(first + _AT_ONCE, lookup.count))
                starts, lengths = lookup.spans(documents)
                targets = count_targets(lookup, starts, lengths - 1)
                if is_pairs:  # each side has a row to itself
                    chosen = lookup.column("divide", documents)
                    lengths = np.maximum(chosen, lengths - chosen)
                long = lengths - 1 > seq_len
                sums += long.sum(), len(documents), targets[long].sum(), targets.sum()
                longest = max(longest, int(lengths.max()) - 1)
        return {"overflow": np.append(sums, longest)}

    what = ["overflow", seq_len, [folder.manifest.splits[split].fingerprint for split in splits]]
    long, documents, lost, targets, longest = setting.cached(what, measure)["overflow"][:].tolist()
    if lost > MOST_LOST * targets:
        split = "" if is_pairs else "overflow: split goes on in another row, without what came before; "
        error = TooMuchOverflow(
            f'Source "{name}": {long:,} of {documents:,} {"pairs" if is_pairs else "conversations"} are longer than '
            f"seq_len ({seq_len}), and hold {lost / targets:.1%} of its targets. seq_len: {longest} fits them all. Or "
            f"say what to do with them: overflow: truncate keeps their start; {split}overflow: drop leaves them out."
        )
        error.seq_len = longest
        raise error
