"""Columns: a shard's arrays that hold something about each of its documents, beside their tokens."""

import itertools
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds

ArrayName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_]{1,100}\Z")]
COLUMN_HASHES = "column_hashes"
"""An array with a hash of each document's values in all the columns that its shard lists."""
ANSWER_ENDS = "answer_ends"
"""For `overflow: turns`: a list for each document, with its length in tokens up to the end of each trained answer."""
ANSWER_COUNTS = "answer_counts"


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the rows of an array belong to documents. They lie in the order of the documents."""

    array: ArrayName
    per: Literal["document", "token", "list"] = "document"
    """Each document has one row, one for each of its tokens, or as many as `counts` says."""
    counts: tuple[ArrayName, int] | None = None
    """For a list: an array with a row for each document, and which of its entries is the list's length."""

    def lengths(self, read: Callable[[str], Array], tokens: Ints) -> Ints:
        """The rows of each document. `read` gives an array by its name, and `tokens` are the documents' lengths."""
        if self.counts is not None:
            return read(self.counts[0])[:, self.counts[1]].astype(np.int64)
        return tokens if self.per == "token" else np.ones_like(tokens)


def hash_documents(columns: tuple[Column, ...], arrays: Mapping[str, Array], tokens: Ints) -> Array:
    """A hash of each document's values. A split's fingerprint covers these, so an edited value is edited data."""
    fixed = [np.zeros((len(tokens), 0), np.uint8)]
    for column in columns:
        array = np.ascontiguousarray(arrays[column.array])
        data = array.reshape(-1).view(np.uint8)
        row_bytes = len(data) // max(1, len(array))
        if column.per != "document" or row_bytes > 8:
            data = _hash_slices(data, bounds(column.lengths(arrays.__getitem__, tokens)) * row_bytes).view(np.uint8)
        fixed.append(data.reshape(len(tokens), -1))
    rows = np.concatenate(fixed, axis=1)
    return _hash_slices(rows.reshape(-1), np.arange(len(tokens) + 1) * rows.shape[1])


def _hash_slices(data: Array, edges: Ints) -> Array:
    view = data.data
    return np.array([xxhash.xxh3_64_intdigest(view[a:b]) for a, b in itertools.pairwise(edges.tolist())], np.uint64)
