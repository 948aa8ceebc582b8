"""What stays of a shard's own arrays when `prepare --out` leaves some of its rows out."""

import msgspec
import numpy as np

from tokenloom.arrays import Array
from tokenloom.kinds.choices import stored
from tokenloom.store.rewrite import rows_kept
from tokenloom.store.shard import Shard


def compact(shard: Shard, kept: Array) -> dict[str, Array]:
    """All labels stay, since each row of a classification file has them as its choices."""
    if "rows" not in shard.info.arrays:  # it has no document
        return {}
    found = {column.array: rows_kept(shard, column, kept) for column in stored.LISTS}
    used = {
        stored.QUESTION: set(shard.checked("rows")[kept, stored.QUESTION_KEY].tolist()),
        stored.CHOICE: set(found["choices"].tolist()),
    }
    lines = [
        (use, text) for use, text in stored.strings(shard) if use not in used or stored.string_key(text) in used[use]
    ]
    found["strings"] = np.frombuffer(msgspec.json.Encoder().encode_lines(lines), np.uint8)
    if "remarks" in shard.info.arrays:
        found["remarks"] = shard.checked("remarks")
    return found
