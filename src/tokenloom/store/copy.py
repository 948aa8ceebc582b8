"""Writes a store as one folder that needs nothing outside it."""

import bisect
import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
from msgspec.structs import replace

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.private import public_name, public_names
from tokenloom.storage.disk import sync_file, sync_folder, write_synced
from tokenloom.storage.local import LocalPath
from tokenloom.storage.location import Location
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import FIRST_DOCUMENT, SHARD, ShardEntry, TokenizerInfo, extents_file, read_manifest
from tokenloom.store.npy import Damaged
from tokenloom.store.refingerprint import has_fingerprint
from tokenloom.store.rewrite import Compact, narrowest, rewrite
from tokenloom.store.shard import WEIGHTS, Shard
from tokenloom.store.split import before_documents, edges_of
from tokenloom.store.verify import Verifier

_LONGEST_NAME = 200


def folder_name(source: str) -> str:
    """A source's name as one harmless path component. No two names give the same: `a/b` is `a%2Fb`."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found.group().encode(errors="surrogatepass"))

    name = re.sub(r"[^\w.+-]|^\.|\.\Z", escaped, source)
    return name if len(name.encode()) <= _LONGEST_NAME else f"{name[:40]}~{digest(source)}"


def refuse_foreign(target: Location) -> None:
    """Raises unless the place is free, an empty folder, a store, or what an unfinished upload of one left."""
    if not target.is_vacant(r"shards|tokenizers|extents-\d+\.npy") and not (target / "manifest.json").is_file():
        raise TokenloomError(f"{target}: exists and is not a store. Choose a new or empty folder.")


def copy_store(folder: StoreFiles, target: Location, compact: Compact = lambda shard, kept: {}) -> bool:
    """Writes the copy, or returns False if the same store is there already. Never replaces anything.

    The copy has no document that its splits leave out, and no path of this machine. `compact` is that of its kind.
    """
    refuse_foreign(target)
    copy = _Copy(folder, compact)
    if (target / "manifest.json").is_file():
        copy.require_same(target)
        verifier = Verifier()
        verifier.standalone(target)
        for fault in verifier.faults:
            raise TokenloomError(f"{fault.folder / fault.file}: {fault.problem}. Remove {target} and run again.")
        return False
    try:
        with target.draft() as draft:
            copy.write(draft)
    except OSError as error:
        cause = error.strerror or error
        raise TokenloomError(f"{target}: cannot write the store ({cause}). Check the space and the rights.") from None
    copy.require_same(target)  # another process may have been first
    return True


class _Copy:
    """Writes one store's copy. Shards are copied as they are where possible, and otherwise rewritten."""

    def __init__(self, folder: StoreFiles, compact: Compact) -> None:
        self._folder = folder
        self._compact = compact
        manifest = folder.manifest
        self._taken = [folder.taken(split) for split in manifest.splits]
        self._tokenizer = replace(manifest.tokenizer, name=public_name(manifest.tokenizer.name))
        self._names = list(map(self._name, range(len(manifest.shards))))

    def _kept(self, number: int) -> Array:
        """Flags the documents of a shard that some split takes."""
        return np.logical_or.reduce([flags(number) for flags in self._taken])

    def _name(self, number: int) -> str:
        """The shard's name in the copy. One that is rewritten has other files, and so gets another name."""
        folder = self._folder
        name = folder.manifest.shards[number].name
        kept = self._kept(number)
        derived = ["derived"] if folder.derives_arrays(number) else []
        is_whole = folder.outside is None and not derived and folder.dtype_of(number) == narrowest(folder)
        if kept.all() and is_whole and not self._quotes_records(number):
            return name
        task, _, place = name.partition("-")
        chosen = [] if kept.all() else [xxhash.xxh3_128_hexdigest(np.packbits(kept).data)]
        return f"{digest(task, narrowest(folder), *chosen, *derived)}-{place}"

    def _quotes_records(self, number: int) -> bool:
        """Whether the shard lists skipped records, whose messages may quote their text."""
        return "skipped" in self._folder.manifest.counts and "skipped" in self._folder.shard(number).info.counts

    def require_same(self, target: Location) -> None:
        """Raises unless the store at `target` is this copy."""
        try:
            found = read_manifest(target)
        except Damaged:
            raise TokenloomError(
                f"{target}: has a manifest.json that is no sound store's. Choose a new folder."
            ) from None
        own = self._folder.manifest
        if not (
            [entry.name for entry in found.shards] == self._names
            and own.tokenizer.fingerprint == found.tokenizer.fingerprint
            and own.splits.keys() == found.splits.keys()
            and all(has_fingerprint(self._folder, name, info.fingerprint) for name, info in found.splits.items())
        ):
            raise TokenloomError(f"{target}: holds another store. Remove it, or choose a new folder.")

    def _parts(self) -> dict[str, Callable[[Path], None]]:
        """What writes each shard and the tokenizer, by their paths in the copy."""
        parts: dict[str, Callable[[Path], None]] = {
            f"shards/{name}": functools.partial(self._write_shard, number) for number, name in enumerate(self._names)
        }
        return parts | {f"tokenizers/{self._tokenizer.fingerprint}": self._write_tokenizer}

    def _write_shard(self, number: int, target: Path) -> None:
        if self._names[number] == self._folder.manifest.shards[number].name:
            _copy_shard(self._folder.shard_path(number), target)
        else:
            rewrite(self._folder, number, self._kept(number), target, self._compact)

    def _write_tokenizer(self, target: Path) -> None:
        _copy_tokenizer(self._folder.tokenizer_path, target)
        info = unseal(target / "info.json", TokenizerInfo)[0]
        write_synced(target / "info.json", seal(replace(info, name=self._tokenizer.name))[0])

    def _write_manifest(self, draft: Path, root: Location) -> None:
        """Writes the manifest and the tables of extents. `root` has the copy's shards."""
        folder = self._folder
        entries = []
        for name, entry in zip(self._names, folder.manifest.shards, strict=True):
            if name != entry.name:
                shard = Shard.open(root / "shards" / name)
                sizes = shard.rows("hashes"), shard.rows("tokens"), shard.info.trained, shard.rows("mask")
                entry = ShardEntry(name, shard.checksum, *sizes, entry.file, entry.line, shard.rows(WEIGHTS))
            entries.append(entry)
        files = public_names(folder.manifest.files)
        manifest = replace(
            folder.manifest,
            shards=entries,
            files=files,
            tokenizer=self._tokenizer,
            dtype=narrowest(folder),
            made_from=[],
        )
        splits = {}
        for name, info in manifest.splits.items():
            extents = None
            if info.documents < sum(entry.documents for entry in entries[slice(*info.shards)]):
                extents = self._write_extents(name, draft / extents_file(manifest, name))
            splits[name] = replace(info, extents=extents)
        write_synced(draft / "manifest.json", seal(replace(manifest, splits=splits), manifest.format)[0])

    def _write_extents(self, split: str, path: Path) -> npy.ArrayInfo:
        """Writes the split's extents, each moved towards the start of its shard by what was removed before it."""
        folder = self._folder
        writer = npy.Writer(path)
        extents = folder.checked_extents(split)
        for number in range(*folder.manifest.splits[split].shards):
            first = bisect.bisect_left(extents[:-1, SHARD], number)
            stop = bisect.bisect_left(extents[:-1, SHARD], number + 1)
            rows = np.array(extents[first:stop])
            if len(rows) and not (kept := self._kept(number)).all():
                # Sum the documents, tokens and trained tokens that are removed before each extent.
                gaps = before_documents(folder.shard(number), edges_of(~kept))
                removed = np.cumsum(np.vstack([[0, 0, 0], gaps[1::2] - gaps[::2]]), axis=0)
                rows[:, FIRST_DOCUMENT:] -= removed[np.searchsorted(gaps[::2, 0], rows[:, FIRST_DOCUMENT])]
            writer.append(rows)
        writer.append(extents[-1:])
        return writer.finish()

    def write(self, draft: Location) -> None:
        """Writes the parts that the draft lacks, and then the manifest."""
        for name, write in self._parts().items():
            if not (draft / name).is_published():
                with (draft / name).staged() as folder:
                    write(folder)
        with draft.staged() as folder:
            folder.mkdir(exist_ok=True)
            self._write_manifest(folder, draft)


def _copy_shard(source: Location, target: Path) -> None:
    target.mkdir(parents=True)
    _copy_files(source, target, ["shard.json", *(f"{array}.npy" for array in Shard.open(source).info.arrays)])
    verifier = Verifier()
    verifier.parts(shards=[LocalPath(target)])
    _raise_first(verifier, source)


def _copy_tokenizer(source: Location, target: Path) -> None:
    (target / "files").mkdir(parents=True)
    files = unseal(source / "info.json", TokenizerInfo)[0].files
    _copy_files(source, target, ["info.json", "token_bytes.npy", *(f"files/{file}" for file in files)])
    sync_folder(target / "files")
    verifier = Verifier()
    verifier.parts(tokenizers=[LocalPath(target)])
    _raise_first(verifier, source)


def _copy_files(source: Location, target: Path, names: list[str]) -> None:
    """Takes names because a web server lists nothing. A missing file is left for the check of the copy to report."""
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            (source / name).download(target / name)
            sync_file(target / name)
    sync_folder(target)


def _raise_first(verifier: Verifier, source: Location) -> None:
    """Blames the original for the first fault that was found in its copy."""
    if verifier.faults:
        raise Damaged(source / verifier.faults[0].file, verifier.faults[0].problem)
