"""Numbers the values that a kept column has in a source's training documents, for the ledger."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.cache.cache import Allocate
from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe.values import name_of_value
from tokenloom.select.column_values import ColumnValues
from tokenloom.select.opened import parts_of
from tokenloom.sources.open_run import OpenRun
from tokenloom.store.files import StoreFiles
from tokenloom.store.paged import IndexArray

MOST_VALUES = 100_000
"""In one source. Each is a line of the ledger, which is held in memory."""


@dataclass(frozen=True)
class NumberedValues:
    """The values of one column in a train split."""

    names: list[str | None]
    """None stands for null."""
    numbers: IndexArray
    """For each document of the split, the place of its value in `names`. It lies in the cache."""


def numbered_values(open_run: OpenRun, column: str) -> dict[int, NumberedValues]:
    """For each source of the run that keeps this column. Raises if none does, or if it has arrays."""
    stores = {number: open_run.files[one.name] for number, one in enumerate(open_run.sources) if one.files}
    known = sorted({name for files in stores.values() for name in files.manifest.kept})
    if column not in known:
        hint = f"{nearest(column, known):.300} " if known else ""
        raise TokenloomError(
            f'--by: no source keeps a column "{column}". {hint}To keep one, set keep: {{{column}: FIELD}} on a source.'
        )
    found = {}
    for number, files in stores.items():
        if (kept := files.manifest.kept.get(column)) is None:
            continue
        start = f'Source "{open_run.sources[number].name}": --by: "{column}"'
        if kept.per == "token" or kept.shape:
            what = "a value for each token" if kept.per == "token" else "an array for each document"
            raise TokenloomError(f"{start} has {what}. Choose a column with one number or text for each document.")
        owner = files.whole.manifest.splits["train"].fingerprint
        build = functools.partial(_number_values, files, column, start)
        arrays = open_run.cache.index(owner, ["numbered values", column, files.identity("train")], build)
        found[number] = NumberedValues(json.loads(arrays["names"][:].tobytes()), arrays["numbers"])
    return found


def _number_values(files: StoreFiles, column: str, start: str, allocate: Allocate) -> dict[str, Array]:
    count = files.manifest.splits["train"].documents
    numbers = allocate(count // 2 + 1).view(np.int32)[:count]
    known: dict[str | None, int] = {}
    filled = 0
    for part in parts_of(files, "train"):
        values, places = ColumnValues.of(part, column).categories()
        own = [known.setdefault(_name(value), len(known)) for value in values]
        if len(known) > MOST_VALUES:
            raise TokenloomError(
                f"{start} has over {MOST_VALUES:,} values, which is the limit. Keep a coarser field, or make one with "
                "a map."
            )
        numbers[filled : filled + len(places)] = np.array(own)[places]
        filled += len(places)
    return {"numbers": numbers, "names": np.frombuffer(json.dumps(list(known)).encode(), np.uint8)}


def _name(value: Any) -> str | None:
    """As `group_by` names a value. A list, such as one of licences, is one value."""
    if value is None or value != value:
        return None
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True)
    return name_of_value(value)
