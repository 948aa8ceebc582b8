"""Writes a shard again for `prepare --out`: with only the documents that some split takes, and with its own tokens."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.storage.disk import sync_folder, write_synced
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.columns import Column
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import HELD_OUT, WEIGHTS, Shard, ShardSums
from tokenloom.store.split import edges_of

_AT_ONCE = 1 << 22
# The message about a skipped record may quote it, and may cut the quotation short.
_QUOTED = re.compile(r"""(?<!\w)["'].*["']|(?<!\w)["'].*""")
# These say nothing of any one document.
OF_THE_SHARD = ("changed", "ids")


Compact = Callable[[Shard, Array], dict[str, Array]]
"""Gives, for the flagged documents of a shard, those arrays of a kind that are no columns which the shard lists."""


def rows_kept(shard: Shard, column: Column, kept: Array) -> Array:
    """The part of a column that belongs to the flagged documents."""
    lengths = column.lengths(shard.checked, np.diff(shard.checked("offsets")))
    return shard.checked(column.array)[np.repeat(kept, lengths)]


def narrowest(folder: StoreFiles) -> str:
    return str(np.min_scalar_type(folder.manifest.tokenizer.vocab_size - 1).name)


def rewrite(folder: StoreFiles, number: int, kept: Array, target: Path, compact: Compact) -> None:
    """`kept` flags the documents that stay."""
    shard = folder.whole_shard(number)
    target.mkdir(parents=True)
    offsets = shard.checked("offsets")
    new_offsets = bounds(np.diff(offsets)[kept])
    of_kind = compact(shard, kept)
    columns = {column.array: column for column in shard.info.columns}
    arrays = {}
    trained = None
    for name in shard.info.arrays.keys() - {"tokens", HELD_OUT}:
        array = shard.checked(name)
        if name in of_kind:
            array = of_kind[name]
        elif name == "offsets":
            array = new_offsets
        elif name == "mask":
            array = _mask(array, offsets, new_offsets, kept)
            trained = int((array[:, 1] - array[:, 0]).sum())
        elif name == WEIGHTS:
            moved, stays = _moved(array[:, :2].astype(np.int64), offsets, new_offsets, kept)
            array = np.column_stack([moved, array[stays, 2]])
        elif name == "left_out":
            lines = [(file, line, _QUOTED.sub("(...)", why)) for file, line, why in shard.left_out()]
            array = np.frombuffer(msgspec.json.Encoder().encode_lines(lines), np.uint8)
        elif name not in OF_THE_SHARD:
            array = rows_kept(shard, columns.get(name, Column(name)), kept)
        arrays[name] = npy.write(target / f"{name}.npy", array, in_blocks=name in columns)
    if folder.outside is None:
        tokens = shard.checked("tokens")
    else:
        tokens = folder.array(number, "tokens", folder.manifest.dtype, folder.manifest.shards[number].tokens)
    writer = npy.Writer(target / "tokens.npy", in_blocks=True)
    with contextlib.ExitStack() as stack:
        stack.callback(writer.abandon)
        for piece, taken in _pieces(tokens, offsets[edges_of(kept)]):
            writer.append(folder.copy_tokens(number, piece, narrowest(folder))[taken])
        arrays["tokens"] = writer.finish()
    trained = writer.rows if trained is None else trained
    sums = ShardSums.of_folder(target, bool(columns))
    info = msgspec.structs.replace(shard.info, arrays=arrays, trained=trained, sums=sums)
    write_synced(target / "shard.json", seal(info)[0])
    sync_folder(target)


def _pieces(tokens: Array, edges: Ints) -> Iterator[tuple[Array, Array]]:
    """The tokens, a bounded number at a time, with flags for those between an even edge and the next."""
    for start in range(0, max(1, len(tokens)), _AT_ONCE):
        piece = tokens[start : start + _AT_ONCE]
        lengths = np.diff(np.concatenate([[0], np.clip(edges - start, 0, len(piece)), [len(piece)]]))
        yield piece, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def _mask(runs: Ints, offsets: Ints, new_offsets: Ints, kept: Array) -> Ints:
    moved, _ = _moved(runs[:, :2], offsets, new_offsets, kept)
    return np.column_stack([moved, bounds(moved[:, 1] - moved[:, 0])[:-1]])


def _moved(runs: Ints, offsets: Ints, new_offsets: Ints, kept: Array) -> tuple[Ints, Array]:
    """The (start, stop) of the kept documents' runs at their new offsets, and a flag for each run that stays."""
    owners = np.searchsorted(offsets, runs[:, 0], "right") - 1
    stays = kept[owners]
    owners = owners[stays]
    return runs[stays] + (new_offsets[bounds(kept)[owners]] - offsets[owners])[:, None], stays
