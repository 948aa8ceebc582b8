"""Writes a shard again for `prepare --out`: with only the documents that some split takes, and with its own tokens."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.kinds.choices import stored
from tokenloom.storage.disk import sync_folder, write_synced
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import HELD_OUT, Shard
from tokenloom.store.split import edges_of

_AT_ONCE = 1 << 22
# The message about a skipped record may quote it, and may cut the quotation short.
_QUOTED = re.compile(r"""(?<!\w)["'].*["']|(?<!\w)["'].*""")
# These say nothing of any one document.
_OF_THE_SHARD = ("changed", "remarks", "ids")


def narrowest(folder: StoreFiles) -> str:
    return str(np.min_scalar_type(folder.manifest.tokenizer.vocab_size - 1).name)


def rewrite(folder: StoreFiles, number: int, kept: Array, target: Path) -> None:
    """`kept` flags the documents that stay."""
    shard = folder.whole_shard(number)
    target.mkdir(parents=True)
    offsets, arrays = shard.checked("offsets"), {}
    new_offsets, trained = bounds(np.diff(offsets)[kept]), None
    for name in shard.info.arrays.keys() - {"tokens", HELD_OUT}:
        array = shard.checked(name)
        if name == "offsets":
            array = new_offsets
        elif name == "mask":
            array = _mask(array, offsets, new_offsets, kept)
            trained = int((array[:, 1] - array[:, 0]).sum())
        elif name == "left_out":
            lines = [(file, line, _QUOTED.sub("(...)", why)) for file, line, why in shard.left_out()]
            array = np.frombuffer(msgspec.json.Encoder().encode_lines(lines), np.uint8)
        elif name == "strings":
            array = _strings(shard, kept)
        elif name in stored.RAGGED:
            array = array[np.repeat(kept, shard.checked("rows")[:, stored.RAGGED[name]])]
        elif name not in _OF_THE_SHARD:
            array = array[kept]
        arrays[name] = npy.write(target / f"{name}.npy", array)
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
    info = msgspec.structs.replace(shard.info, arrays=arrays, trained=writer.rows if trained is None else trained)
    write_synced(target / "shard.json", seal(info)[0])
    sync_folder(target)


def _pieces(tokens: Array, edges: Ints) -> Iterator[tuple[Array, Array]]:
    """The tokens, a bounded number at a time, with flags for those between an even edge and the next."""
    for start in range(0, max(1, len(tokens)), _AT_ONCE):
        piece = tokens[start : start + _AT_ONCE]
        lengths = np.diff(np.concatenate([[0], np.clip(edges - start, 0, len(piece)), [len(piece)]]))
        yield piece, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def _mask(runs: Ints, offsets: Ints, new_offsets: Ints, kept: Array) -> Ints:
    owners = np.searchsorted(offsets, runs[:, 0], "right") - 1
    runs, owners = runs[kept[owners]], owners[kept[owners]]
    moved = runs[:, :2] + (new_offsets[bounds(kept)[owners]] - offsets[owners])[:, None]
    return np.column_stack([moved, bounds(moved[:, 1] - moved[:, 0])[:-1]])


def _strings(shard: Shard, kept: Array) -> Array:
    """Those of the rows that stay. All labels stay, since each row of a classification file has them as its choices."""
    rows = shard.checked("rows")
    used = {
        stored.QUESTION: set(rows[kept, stored.QUESTION_KEY].tolist()),
        stored.CHOICE: set(shard.checked("choices")[np.repeat(kept, rows[:, stored.CHOICES])].tolist()),
    }
    lines = [
        (use, text) for use, text in stored.strings(shard) if use not in used or stored.string_key(text) in used[use]
    ]
    return np.frombuffer(msgspec.json.Encoder().encode_lines(lines), np.uint8)
