"""One shard: an immutable folder of arrays that hold some consecutive documents."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.storage.disk import write_synced
from tokenloom.storage.location import Location
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.columns import COLUMN_HASHES, ArrayName, Column, hash_documents
from tokenloom.store.fingerprint import WordSum
from tokenloom.store.kept_values import KeptType, KeptValues, common_type, hash_kept, stored_columns

# The columns of hashes.npy. GROUP and CONTENT come from the text, so they are the same under every tokenizer.
GROUP, CONTENT, TOKENS = range(3)
TEXT_BYTES = "text_bytes"
"""An array with the bytes of the text that each document's targets stand for, where that is not all of its text."""
HELD_OUT = "held_out"
"""An array of (document, place in MARKED_SPLITS), for the documents whose records say that they are held out."""
HOLDOUT_KEYS = "holdout_keys"
"""An array with a hash of each document's value in the field that `holdout` goes by."""
WEIGHTS = "weights"
"""A float64 array of (start, stop, weight), rising, for the runs of trained tokens whose weight is not 1."""
MOST_UNUSED = 40


@dataclass(frozen=True)
class GivenIds:
    """How a document relates to the ids of its record, from which padding was removed or to which a frame was added."""

    count: int
    """The record's ids."""
    places: Ints
    """For each token, its place among them. An added BOS has -1, and an added EOS the place after the last id."""
    ends_with_added: bool = False


@dataclass(frozen=True)
class Encoded:
    """Consecutive documents. The tokens of a very long one may come ahead of it, in pieces that have no lengths."""

    tokens: Array
    lengths: Ints
    records: Ints
    """For each document, which of the records given to the encoder it came from."""
    hashes: Array
    sizes: Ints
    """UTF-8 bytes of each document's text."""
    runs: Ints | None = None
    """(start, stop) in `tokens` of each trained run, rising. No run holds a document's first token."""
    weights: Array | None = None
    """(start, stop, weight) of the parts of those runs whose weight is not 1. The TOKENS hashes cover them."""
    extras: dict[str, Array] = field(default_factory=dict)
    """Further arrays of a kind, each appended along its first axis."""
    columns: tuple[Column, ...] = ()
    """Those of the extras that the shard is to list. They are part of the fingerprint, and are fetched by block."""
    kept: dict[str, KeptValues] = field(default_factory=dict)
    """The values of the source's `keep`."""
    given: dict[int, GivenIds] = field(default_factory=dict)
    """By the document's number, where its record has other ids than it."""
    problems: list[tuple[int, str]] = field(default_factory=list)
    """(record, cause and remedy) of bad records."""
    dropped: list[tuple[int, str]] = field(default_factory=list)
    """(record, reason) of records that are sound but give no document."""
    changed: list[tuple[int, str]] = field(default_factory=list)
    """(record, what happened to it) of records that are kept, but not whole."""
    counts: dict[str, int] = field(default_factory=dict)

    def of_records(self, numbers: Ints) -> "Encoded":
        """The same, where the records that were given to the encoder have these numbers."""

        def renumbered(notes: list[tuple[int, str]]) -> list[tuple[int, str]]:
            return [(int(numbers[record]), why) for record, why in notes]

        return replace(
            self,
            records=numbers[self.records],
            problems=renumbered(self.problems),
            dropped=renumbered(self.dropped),
            changed=renumbered(self.changed),
        )

    def without_documents(self) -> "Encoded":
        return Encoded(self.tokens[:0], self.lengths[:0], self.records[:0], self.hashes[:0], self.sizes[:0])


class ShardSums(msgspec.Struct, frozen=True):
    """What a manifest needs of all a shard's documents, so that making one reads no array."""

    bytes: Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
    """Of their text."""
    words: WordSum

    @classmethod
    def of(cls, read: Callable[[str], Array], has_columns: bool) -> "ShardSums":
        """`read` gives an array of the shard."""
        return cls(int(read("origins")[:, 2].sum()), WordSum.of(words_of(read, has_columns)))

    @classmethod
    def of_folder(cls, folder: Path, has_columns: bool) -> "ShardSums":
        """Of a shard whose arrays have just been written."""
        return cls.of(lambda name: np.load(folder / f"{name}.npy"), has_columns)


def words_of(read: Callable[[str], Array], has_columns: bool, flags: Array | slice = slice(None)) -> Array:
    """What the flagged documents add to a split's fingerprint: each one's hash of tokens, and any of its columns."""
    hashes = read("hashes")[:, TOKENS][flags]
    if has_columns and len(hashes):
        hashes = np.column_stack([hashes, read(COLUMN_HASHES)[flags]])
    return np.ascontiguousarray(hashes).reshape(-1)


class ShardInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of shard.json."""

    arrays: dict[ArrayName, npy.ArrayInfo]
    trained: int
    counts: dict[str, int]
    blocks: int
    """The chunks of its task's input that this shard and those before it have used up. The format fixes the name."""
    lines: int
    """Lines in those chunks."""
    last: bool
    """Whether its task ends with it."""
    unused: tuple[str, ...] = ()
    """The fields of its records that no document uses."""
    columns: tuple[Column, ...] = ()
    kept: dict[str, KeptType] = {}
    """The type of each of those columns that `keep` asked for, in this shard."""
    sums: ShardSums | None = None
    """None in the shards of earlier releases."""


@dataclass(frozen=True)
class Shard:
    """An open shard. Its arrays are mapped on demand."""

    folder: Location
    info: ShardInfo
    checksum: str

    @classmethod
    def open(cls, folder: Location) -> "Shard":
        return cls(folder, *unseal(folder / "shard.json", ShardInfo))

    def rows(self, name: str) -> int:
        return self.info.arrays[name].shape[0] if name in self.info.arrays else 0

    @property
    def tokens(self) -> int:
        """How many it has. A shard of another tool's token file has no array of them, and trains on all."""
        return self.rows("tokens") if "tokens" in self.info.arrays else self.info.trained

    def array(self, name: str) -> Array:
        if name not in self.info.arrays:
            raise npy.Damaged(self.folder / "shard.json", f"it lists no {name}")
        return npy.open_listed(self.folder / f"{name}.npy", self.info.arrays[name])

    def checked(self, name: str) -> Array:
        """An array, checked against its checksum. For one that is read whole in any case, and then trusted."""
        array = self.array(name)
        if xxhash.xxh3_128_hexdigest(array.reshape(-1).view(np.uint8).data) != self.info.arrays[name].checksum:
            raise npy.Damaged(self.folder / f"{name}.npy", "its content does not match its checksum")
        return array

    def sums(self) -> ShardSums:
        return self.info.sums or ShardSums.of(self.array, bool(self.info.columns))

    def left_out(self, name: str = "left_out") -> Iterator[tuple[int, int, str]]:
        """(file of the task, line, why) of each record that was skipped or dropped; under "changed", kept in part."""
        if name in self.info.arrays:
            for line in self.checked(name).tobytes().splitlines():
                yield msgspec.json.decode(line, type=tuple[int, int, str])


class ShardWriter:
    """Streams documents into a folder, which is a shard once `finish` has run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, npy.Writer] = {}
        self._tokens = 0
        self._ended = 0
        """The tokens of the documents that are complete."""
        self._trained = 0
        self._columns: tuple[Column, ...] = ()
        self._kept: dict[str, list[KeptValues]] = {}
        """Held until the shard ends, since any document may widen a column's type."""
        self.counts: Counter[str] = Counter()
        self.unused: dict[str, None] = {}
        self.append("offsets", np.zeros(1, np.int64))
        self.append("hashes", np.zeros((0, 3), np.uint64))
        self.append("origins", np.zeros((0, 3), np.int64))

    def append(self, name: str, piece: Array) -> None:
        """Adds rows to an array of the shard, which its first rows create."""
        if name not in self._writers:
            in_blocks = name == "tokens" or any(column.array == name for column in self._columns)
            self._writers[name] = npy.Writer(self._folder / f"{name}.npy", in_blocks=in_blocks)
        self._writers[name].append(piece)

    def add(self, encoded: Encoded, file: int | Ints, lines: Ints, marks: Ints | None = None) -> None:
        """`lines` has the line of each document, and `marks` the split that its record names, 0 for train."""
        if marks is not None and len(held_out := np.flatnonzero(marks)):
            self.append(HELD_OUT, np.column_stack([held_out + self._writers["hashes"].rows, marks[held_out]]))
        if encoded.runs is not None:
            before = self._trained + bounds(encoded.runs[:, 1] - encoded.runs[:, 0])
            self.append("mask", np.column_stack([encoded.runs + self._tokens, before[:-1]]))
            self._trained = int(before[-1])
        if encoded.weights is not None:
            self.append(WEIGHTS, encoded.weights + np.array([self._tokens, self._tokens, 0]))
        self.append("tokens", encoded.tokens)
        self._tokens += len(encoded.tokens)
        self.add_documents(encoded.lengths, encoded.hashes, file, lines, encoded.sizes)
        self._columns = encoded.columns or self._columns
        if (encoded.columns or encoded.kept) and len(encoded.lengths):
            hashes = np.zeros(len(encoded.lengths), np.uint64)
            if encoded.columns:
                hashes = hash_documents(encoded.columns, encoded.extras, encoded.lengths)
            self.append(COLUMN_HASHES, hash_kept(encoded.kept, hashes))
            for name, values in encoded.kept.items():
                self._kept.setdefault(name, []).append(values)
        for name, piece in encoded.extras.items():
            self.append(name, piece)
        self.counts.update(encoded.counts)

    def add_documents(self, lengths: Ints, hashes: Array, file: int | Ints, lines: Ints, sizes: Ints) -> None:
        """Adds the rows that every document has, wherever its tokens are."""
        offsets = self._ended + bounds(lengths)
        self._ended = int(offsets[-1])
        self.append("offsets", offsets[1:])
        self.append("hashes", hashes)
        self.append("origins", np.column_stack([np.full(len(lines), file), lines, sizes]))

    def leave_out(self, file: int, records: list[tuple[int, str]], name: str = "left_out") -> None:
        """Lists (line, why) of records that give no document; under "changed", of those kept in part."""
        if records:
            notes = [(file, line, why.encode(errors="backslashreplace").decode()) for line, why in sorted(records)]
            self.append(name, np.frombuffer(msgspec.json.Encoder().encode_lines(notes), np.uint8))

    def _write_kept(self) -> dict[str, KeptType]:
        types = {name: common_type(name, (part.type for part in parts)) for name, parts in self._kept.items()}
        for name, parts in self._kept.items():
            columns = stored_columns(name, types[name])
            self._columns += tuple(columns)
            for part in parts:
                for column, array in zip(columns, part.arrays(types[name]), strict=True):
                    self.append(column.array, array)
        return types

    def finish(self, chunks: int, lines: int, last: bool) -> None:
        kept = self._write_kept()
        arrays = {name: writer.finish() for name, writer in self._writers.items()}
        trained = self._trained if "mask" in arrays else self._ended
        unused = tuple(self.unused)[:MOST_UNUSED]
        sums = ShardSums.of_folder(self._folder, bool(self._columns))
        info = ShardInfo(arrays, trained, dict(self.counts), chunks, lines, last, unused, self._columns, kept, sums)
        write_synced(self._folder / "shard.json", seal(info)[0])

    def abandon(self) -> None:
        for writer in self._writers.values():
            writer.abandon()
