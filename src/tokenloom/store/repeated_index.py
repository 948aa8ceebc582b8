"""The index of a split in which documents come several times."""

import bisect
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from tokenloom.arrays import Ints
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import DOCUMENTS
from tokenloom.store.paged import IndexArray


class RepeatedIndex(DocumentIndex):
    """Numbers every copy as a document. Its extents are layers, each of which has some of the split's documents once.

    `arrays` has the `extents`, the rows at which the `layers` start, and the number in the split of each extent's first
    document (`firsts`).
    """

    def __init__(self, files: StoreFiles, split: str, arrays: Mapping[str, IndexArray]) -> None:
        documents, tokens, size, served = arrays["sizes"][:].tolist()
        fingerprint = arrays["fingerprint"][:].tobytes().hex()
        manifest = files.manifest
        info = msgspec.structs.replace(
            manifest.splits[split], documents=documents, tokens=tokens, bytes=size, fingerprint=fingerprint
        )
        repeated = msgspec.structs.replace(manifest, splits={split: info})
        super().__init__(replace(files, manifest=repeated, narrowed={split: arrays["extents"]}), split)
        self._firsts = arrays["firsts"]
        self.layers: list[int] = arrays["layers"][:].tolist()
        self.counts = {"repeats": documents - served, "repeated_0_times": manifest.splits[split].documents - served}

    def numbers_in_store(self, documents: Ints) -> Ints:
        extents, _ = self._find(documents, 1, 0)
        return self._firsts[extents] + documents - self._extents[extents, DOCUMENTS]

    def copies_of(self, document: int) -> list[int]:
        found = []
        for first, stop in zip(self.layers, self.layers[1:], strict=False):
            at = bisect.bisect_right(self._firsts, document, first, stop) - 1
            if at < first:
                continue
            copy = int(self._table[at][DOCUMENTS] + document - self._firsts[at])
            if copy < self._table[at + 1][DOCUMENTS]:
                found.append(copy)
        return found
