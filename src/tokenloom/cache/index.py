"""Opens the folder of an index, so that nothing is read from it that does not match a checksum."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.storage.disk import write_note
from tokenloom.storage.local import LocalPath
from tokenloom.storage.memory_maps import map_file
from tokenloom.store import npy
from tokenloom.store.checksummed_json import unseal
from tokenloom.store.paged import IndexArray, Paged, count_pages, page_checksums

SMALL_BYTES = 1 << 20
"""An array of up to this size is read into memory and checked at once."""


def open_index(folder: Path, mend: Callable[[], dict[str, Array]]) -> dict[str, IndexArray]:
    """Opens each array. Raises Damaged for damage that shows at once, and calls `mend` for any that shows later."""
    found: dict[str, IndexArray] = {}
    for name, info in unseal(folder / "index.json", dict[str, npy.ArrayInfo])[0].items():
        array = npy.open_listed(LocalPath(folder / f"{name}.npy"), info)
        checksums = map_file(folder / f"{name}.pages") if array.nbytes > SMALL_BYTES else None
        if checksums is None or len(checksums) != 8 * count_pages(array):
            found[name] = _checked(folder, name, array, info)
        else:
            found[name] = Paged(array, checksums.view(np.uint64), functools.partial(lambda key: mend()[key], name))
    return found


def check_index(folder: Path) -> dict[str, Array]:
    """Opens each array and reads all of it. Raises Damaged if any of it is."""
    listed, _ = unseal(folder / "index.json", dict[str, npy.ArrayInfo])
    return {
        name: _checked(folder, name, npy.open_listed(LocalPath(folder / f"{name}.npy"), info), info)
        for name, info in listed.items()
    }


def save_page_checksums(folder: Path, name: str, array: Array) -> None:
    """Keeps the checksums of a large array's pages. Without them, whoever opens it reads all of it."""
    if array.nbytes > SMALL_BYTES:
        write_note(folder / f"{name}.pages", page_checksums(array, range(count_pages(array))).data)


def _checked(folder: Path, name: str, array: Array, info: npy.ArrayInfo) -> Array:
    if array.nbytes <= SMALL_BYTES:
        array = array.copy()
        array.flags.writeable = False  # as a map is, so that kernels are compiled once for both
    if xxhash.xxh3_128_hexdigest(array.reshape(-1).view(np.uint8).data) != info.checksum:
        raise npy.Damaged(folder / f"{name}.npy", "its content does not match its checksum")
    save_page_checksums(folder, name, array)
    return array
