"""holdout for a source that is one long text: makes two documents of it, the second of which is held out."""

import functools
import os
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from tokenloom import read
from tokenloom.arrays import Array
from tokenloom.kinds.encoder import hash_pairs
from tokenloom.kinds.record_weights import weighted_hashes
from tokenloom.kinds.table import PLAIN
from tokenloom.preparing.job import Job
from tokenloom.preparing.text_cut import Cut, LongDocument, ReadText
from tokenloom.storage.disk import sync_file, write_synced
from tokenloom.storage.location import Location, NotLocal
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal
from tokenloom.store.files import StoreFiles
from tokenloom.store.rewrite import OF_THE_SHARD
from tokenloom.store.shard import CONTENT, GROUP, HELD_OUT, TEXT_BYTES, WEIGHTS, Shard, ShardSums
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import load

_AT_ONCE = 1 << 20


def is_one_text(job: Job, training: list[Shard]) -> bool:
    """Whether a fraction is to be held out of a single plain document, which no choice of documents can do."""
    keys = job.source.holdout_keys
    if not keys.fraction or keys.by or any(shard.rows(HELD_OUT) for shard in training):
        return False
    return sum(shard.rows("hashes") for shard in training) == 1 and job.kind is PLAIN


def cut_in_two(job: Job, files: StoreFiles, number: int) -> Shard | None:
    """Publishes a shard with the same tokens as this one, in two documents. None if they are too few."""
    shard = files.whole_shard(number)
    entry = files.manifest.shards[number]
    file, line, size = shard.checked("origins")[0].tolist()
    document = LongDocument(
        tokens=files.array(number, "tokens", files.manifest.dtype, entry.tokens),
        size=size,
        tokenizer=None if job.definition == NO_TOKENIZER else load(job.definition),
        text=_text_in_file(job, entry.file + file, shard.checked("hashes")[0]),
        parse_special=job.source.special_tokens == "parse",
    )
    if (cut := document.cut_before_last(job.source.holdout_keys.fraction or 0)) is None:
        return None
    changed = {
        "offsets": np.array([0, cut.tokens, entry.tokens]),
        "origins": np.array([[file, line, cut.bytes], [file, line + cut.lines, size - cut.bytes]]),
        "hashes": _hashes(document.tokens, cut, shard.checked("hashes")[0]),
    }
    if TEXT_BYTES in shard.info.arrays:
        whole = int(shard.checked(TEXT_BYTES)[0])
        before = whole * cut.bytes // max(1, size)
        changed[TEXT_BYTES] = np.array([before, whole - before])
    if WEIGHTS in shard.info.arrays:
        changed[WEIGHTS] = np.array([[0, cut.tokens, 0], [cut.tokens, entry.tokens, 0]], np.float64)
        changed[WEIGHTS][:, 2] = shard.checked(WEIGHTS)[0, 2]
        changed["hashes"] = weighted_hashes(changed["hashes"], changed[WEIGHTS][:, 2])
    target = job.cache.shard(f"{job.key}-0")
    with job.cache.scratch(job.key) as folder:
        _write_shard(shard, changed, folder)
        target.publish(folder)
    return Shard.open(target)


def _text_in_file(job: Job, number: int, hashes: Array) -> ReadText | None:
    """The document's text, if it stands so in a text file. If not, its lines are not those of the file."""
    item = job.all_inputs[number]
    if job.source.tokens or item.file is None or not read.format_of(item.file, job.reader.options).startswith("text"):
        return None
    for chunk in job.reader.chunks(item):
        for record in chunk.parse().values:
            text = functools.partial(_pieces, record["text"])
            content = xxhash.xxh3_128()
            for piece in text():
                content.update(piece)
            if np.array_equal(hash_pairs([content.digest()])[0], hashes[[GROUP, CONTENT]]):
                return text
    return None


def _pieces(text: str | read.LongText) -> "map[bytes]":
    return map(str.encode, [text] if isinstance(text, str) else text.pieces())


def _hashes(tokens: Array, cut: Cut, of_whole: Array) -> Array:
    """Those of each part's ids. The end keeps the text's group, so that no source trains on a copy of the whole."""
    digests = b""
    for part in (tokens[: cut.tokens], tokens[cut.tokens :]):
        hashers = xxhash.xxh3_128(), xxhash.xxh3_64()
        for start in range(0, len(part), _AT_ONCE):
            ids = part[start : start + _AT_ONCE].astype("<u4")
            for hasher in hashers:
                hasher.update(ids.data)
        digests += b"".join(hasher.digest() for hasher in hashers)
    hashes = np.frombuffer(digests, ">u8").reshape(2, 3).astype(np.uint64)
    hashes[1, GROUP] = of_whole[GROUP]
    return hashes


def _write_shard(shard: Shard, changed: dict[str, Array], folder: Path) -> None:
    """Arrays of tokens stay as they are, and both parts get the document's other values."""
    columns = {column.array: column for column in shard.info.columns}
    arrays = dict(shard.info.arrays)
    for name in arrays:
        path = folder / f"{name}.npy"
        if name in ("tokens", "left_out", *OF_THE_SHARD) or (name in columns and columns[name].per == "token"):
            _link_or_copy(shard.folder / path.name, path)
        else:
            array = changed[name] if name in changed else np.concatenate([shard.checked(name)] * 2)
            arrays[name] = npy.write(path, array, in_blocks=name in columns)
    sums = ShardSums.of_folder(folder, bool(columns))
    write_synced(folder / "shard.json", seal(msgspec.structs.replace(shard.info, arrays=arrays, sums=sums))[0])


def _link_or_copy(source: Location, target: Path) -> None:
    try:
        os.link(source.as_path(), target)
    except (NotLocal, OSError):
        source.download(target)
        sync_file(target)
