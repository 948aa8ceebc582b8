"""Links each document to the one before it that has the same key, in each band. No pairs of a bucket are listed."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array, groups
from tokenloom.compiled import kernel
from tokenloom.select.copies.spill import Spilled

PARTITION = 2_000_000
"""Documents whose keys of one band are in memory at once, at up to 50 bytes each."""
_CHUNK = 1 << 18
_ENTRY = np.dtype([("key", np.uint64), ("document", np.uint32)])


class Links:
    """Documents are numbered from 1, and 0 is none. Links lead only to the first `targets` of them."""

    def __init__(self, keys: Iterable[Array], bands: int, documents: int, targets: int, folder: Path) -> None:
        """`keys` has a row for each band, and comes in parts that follow each other."""
        self._bands = bands
        self._earlier = Spilled(folder / "earlier", np.uint32, bands * (documents + 1))
        self._linked = Spilled(folder / "linked", np.bool_, documents + 1)
        partitions = documents // PARTITION + 1
        # 1. Deal the keys into files, so that equal ones land in the same file, in the order of their documents.
        first = 1
        for part in keys:
            entries = np.empty(part.shape[1], _ENTRY)
            entries["document"] = np.arange(first, first + len(entries))
            first += len(entries)
            for band, own in enumerate(part):
                entries["key"] = own
                for partition, chosen in groups((own >> 32) * partitions >> 32):
                    with (folder / f"keys-{band}-{partition}").open("ab") as file:
                        file.write(entries[chosen].view(np.uint8).data)
        # 2. Go through each file with a table of the last document that had each key.
        for band in range(bands):
            for path in folder.glob(f"keys-{band}-*"):
                self._link(path, self.earlier[band], targets)
                path.unlink()
            self.release()

    @property
    def earlier(self) -> Array:
        """For each band and document, the last document before it in its bucket."""
        return self._earlier.array.reshape(self._bands, -1)

    @property
    def linked(self) -> Array:
        """Flags the documents at either end of any link."""
        return self._linked.array

    def release(self) -> None:
        self._earlier.release()

    def _link(self, path: Path, earlier: Array, targets: int) -> None:
        total = path.stat().st_size // _ENTRY.itemsize
        table = _table(min(total, targets, PARTITION))
        filled = 0
        with path.open("rb") as file:
            for _ in range(0, total, _CHUNK):
                entries = np.fromfile(file, _ENTRY, _CHUNK)
                most = min(filled + len(entries), targets)
                if most > len(table) * 3 // 4:
                    held = table[table["document"] > 0]
                    table = _table(most)
                    _enter(held, table, targets, earlier, self.linked)  # their keys differ, so this links none
                filled += _enter(entries, table, targets, earlier, self.linked)


def _table(keys: int) -> Array:
    return np.zeros(2 << keys.bit_length(), _ENTRY)


@kernel
def _enter(entries: Array, table: Array, targets: int, earlier: Array, linked: Array) -> int:
    """Returns how many keys the table has gained."""
    mask = len(table) - 1
    gained = 0
    for at in range(len(entries)):
        key = entries[at].key
        document = entries[at].document
        place = np.int64(key & np.uint64(mask))
        while table[place].document and table[place].key != key:
            place = (place + 1) & mask
        last = table[place].document
        if last:
            earlier[document] = last
            linked[document] = True
            linked[last] = True
        if document <= targets:
            gained += last == 0
            table[place].key = key
            table[place].document = document
    return gained
