"""A store: the documents of one split of one source, in order."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.splits import train_first
from tokenloom.store.external_tokens import ExternalTokens
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import Manifest

if TYPE_CHECKING:
    from tokenloom.store.document_index import DocumentIndex


class Store:
    """The tokenized documents of one split of one source. `store[i]` is the token ids of one, as int64."""

    def __init__(self, folder: StoreFiles, split: str) -> None:
        self._files = folder
        self._split = split
        self._info = folder.manifest.splits[split]

    def __len__(self) -> int:
        return self._info.documents

    def __getitem__(self, document: int) -> Ints:
        starts, lengths = self._index.spans(self._one(document))
        shard, offset, _ = self._index.place(starts)
        return self._index.read(int(shard[0]), offset[0], offset[0] + lengths[0], np.int64)

    def __iter__(self) -> Iterator[Ints]:
        for first in range(0, len(self), 4096):
            starts, lengths = self._index.spans(np.arange(first, min(first + 4096, len(self))))
            shards, offsets, _ = self._index.place(starts)
            for shard, offset, length in zip(shards.tolist(), offsets.tolist(), lengths.tolist(), strict=True):
                yield self._index.read(shard, offset, offset + length, np.int64)

    def __repr__(self) -> str:
        return f"<Store {self._split}: {len(self):,} documents, {self.num_tokens:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        folder = self._files
        narrowed = (folder.manifest, np.array(folder.extents(self._split))) if folder.stored else None
        reopen = folder.reopen or functools.partial(StoreFiles.open, folder.path, folder.root, folder.manifest.files)
        return _unpickle, (reopen, self._split, folder.outside, narrowed)

    @property
    def num_tokens(self) -> int:
        return self._info.tokens

    @property
    def bytes_per_token(self) -> float | None:
        """UTF-8 bytes of the text for each token, BOS and EOS included. None for token files without a tokenizer."""
        return self._info.bytes / self._info.tokens if self._info.bytes else None

    @property
    def fingerprint(self) -> str:
        """Stands for the tokens, masks and columns of the documents in their order, however they were stored."""
        return self._info.fingerprint

    @property
    def counts(self) -> dict[str, int]:
        """Over all splits of the source: the records read, and those left out for each reason."""
        return dict(self._files.manifest.counts)

    def left_out(self) -> Iterator[tuple[str, int, str]]:
        """Over all splits of the source: (file, line, why) of each record that was bad or gave no document."""
        return self._files.left_out()

    def origin(self, document: int) -> tuple[str, int]:
        """The file that a document came from, and the line on which its record starts."""
        return self._index.origins(self._one(document))[0]

    def column(self, name: str) -> Array | list[Any]:
        """A column of `keep`, with an entry for each document. An array of numbers of one shape, or else a list."""
        self._index.kept.require(name)
        return self._index.kept.of_documents(name, *self._index.home(np.arange(len(self))))

    def _one(self, document: int) -> Ints:
        """The document's number as an array of one, counted from the start."""
        document = operator.index(document)
        if not -len(self) <= document < len(self):
            raise IndexError(f"document {document} is not among the {len(self):,} of this store")
        return np.array([document % len(self)])

    @functools.cached_property
    def _index(self) -> "DocumentIndex":
        from tokenloom.store.document_index import DocumentIndex  # brings numba, which preparing does not need

        return DocumentIndex(self._files, self._split)


def _unpickle(
    reopen: Callable[[], StoreFiles],
    split: str,
    outside: list[ExternalTokens] | None,
    narrowed: tuple[Manifest, Ints] | None,
) -> Store:
    folder = replace(reopen(), outside=outside)
    if narrowed:
        narrowed[1].flags.writeable = False
        folder = replace(folder, manifest=narrowed[0], stored=folder.manifest, narrowed={split: narrowed[1]})
    return Store(folder, split)


def stores_of(folder: StoreFiles) -> dict[str, Store]:
    """The store of each split, train first."""
    return {split: Store(folder, split) for split in train_first(folder.manifest.splits)}
