"""Writes a store as one folder that needs nothing outside it."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.store import npy
from tokenloom.store.manifest import TokenizerInfo, extents_file, read_manifest
from tokenloom.store.npy import Damaged
from tokenloom.store.publish import publish, published, scratch, sync_folder, upload, write_synced
from tokenloom.store.remote import Place, Url, is_file
from tokenloom.store.sealed import seal, unseal
from tokenloom.store.shard import Shard
from tokenloom.store.store import Folder
from tokenloom.store.verify import Verifier
from tokenloom.store.whole import whole_manifest, whole_name, write_whole

_LONGEST_NAME = 200


def folder_name(source: str) -> str:
    """One harmless part of a path, and another for each source: `a/b` is `a%2Fb`, and `..` is `%2E%2E`."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found.group().encode(errors="surrogatepass"))

    name = re.sub(r"[^\w.+-]|^\.|\.\Z", escaped, source)
    return name if len(name.encode()) <= _LONGEST_NAME else f"{name[:40]}~{digest(source)}"


def refuse_foreign(target: Place) -> None:
    """Raises unless the place is free, an empty folder, a store, or what an unfinished upload of one left."""
    if isinstance(target, Url):
        free = all(re.fullmatch(r"shards|tokenizers|extents-\d+\.npy", found.name) for found in target.inside())
    else:
        free = not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir()))
    if not free and not is_file(target / "manifest.json"):
        raise TokenloomError(f"{target}: exists and is not a store. Choose a new or empty folder.")


def copy_store(folder: Folder, target: Place) -> bool:
    """Returns False where the same store is there already. Never replaces anything."""
    refuse_foreign(target)
    if is_file(target / "manifest.json"):
        _require_same(folder, target)
        (verifier := Verifier()).standalone(target)
        for fault in verifier.faults:
            raise TokenloomError(f"{fault.folder / fault.file}: {fault.problem}. Remove {target} and run again.")
        return False
    if isinstance(target, Url):
        _upload(folder, target)
        _require_same(folder, target)
        return True
    place = target.resolve()
    if place == Path.cwd() or os.path.ismount(place):
        raise TokenloomError(f"{target}: a store is renamed into place, which cannot be done here. Name a subfolder.")
    try:
        with scratch(place.parent, ".tokenloom") as copy:
            _fill(copy, folder)
            publish(copy, place)
    except OSError as error:
        cause = error.strerror or error
        raise TokenloomError(f"{target}: cannot write the store ({cause}). Check the space and the rights.") from None
    _require_same(folder, target)  # another process may have been first
    return True


def _require_same(folder: Folder, target: Place) -> None:
    try:
        found = read_manifest(target)
    except Damaged:
        raise TokenloomError(f"{target}: has a manifest.json that is no sound store's. Choose a new folder.") from None
    manifest = folder.manifest
    if folder.outside and [whole_name(folder, n) for n in range(len(manifest.shards))] == [
        s.name for s in found.shards
    ]:
        manifest = whole_manifest(folder, target)
    facts = [(one.shards, one.splits, one.tokenizer.fingerprint) for one in (manifest, found)]
    if facts[0] != facts[1]:
        raise TokenloomError(f"{target}: holds another store. Remove it, or choose a new folder.")


def _parts(folder: Folder) -> dict[str, Callable[[Path], None]]:
    """What writes each shard and the tokenizer, by their paths in the copy."""
    parts: dict[str, Callable[[Path], None]] = {}
    for number, entry in enumerate(folder.manifest.shards):
        if folder.outside:
            parts[f"shards/{whole_name(folder, number)}"] = functools.partial(write_whole, folder, number)
        else:
            parts[f"shards/{entry.name}"] = functools.partial(_copy_part, folder.shard_path(number))
    return parts | {f"tokenizers/{folder.tokenizer_path.name}": functools.partial(_copy_part, folder.tokenizer_path)}


def _own_files(copy: Path, folder: Folder, root: Place) -> None:
    """`root` has the copy's shards."""
    for name, split in folder.manifest.splits.items():
        if split.extents is not None:
            file = extents_file(folder.manifest, name)
            _copy_file(folder.path / file, copy / file)
            if problem := npy.fault(copy / file, split.extents):
                raise Damaged(folder.path / file, problem)
    write_synced(copy / "manifest.json", seal(whole_manifest(folder, root) if folder.outside else folder.manifest)[0])


def _fill(copy: Path, folder: Folder) -> None:
    for name, write in _parts(folder).items():
        write(copy / name)
    for name in ("shards", "tokenizers"):
        sync_folder(copy / name)
    _own_files(copy, folder, copy)


def _upload(folder: Folder, target: Url) -> None:
    """A part at a time and the manifest last, so a second run goes on where the first stopped."""
    staging = target.downloads.folder.parent / "tmp"
    for name, write in _parts(folder).items():
        if not published(target / name):
            with scratch(staging, "removed") as room:
                write(room / name)
                upload(room / name, target / name)
    with scratch(staging, "removed") as room:
        _own_files(room, folder, target)
        upload(room, target)


def _copy_part(place: Place, target: Path) -> None:
    """Copies a shard or a tokenizer, and checks the copy."""
    is_shard = target.parent.name == "shards"
    target.mkdir(parents=True)
    # The names come from the descriptions, since a web server lists nothing.
    if is_shard:
        for name in ["shard.json", *(f"{array}.npy" for array in Shard.open(place).info.arrays)]:
            _copy_file(place / name, target / name)
    else:
        (target / "files").mkdir()
        files = unseal(place / "info.json", TokenizerInfo)[0].files
        for name in ["info.json", "token_bytes.npy", *(f"files/{file}" for file in files)]:
            _copy_file(place / name, target / name)
        sync_folder(target / "files")
    sync_folder(target)
    (verifier := Verifier()).parts([target] * is_shard, [target] * (not is_shard))
    for fault in verifier.faults:
        raise Damaged(place / fault.file, fault.problem)


def _copy_file(place: Place, target: Path) -> None:
    """What is missing is left for the check of the copy to name."""
    with contextlib.suppress(FileNotFoundError):
        if isinstance(place, Url):
            pieces = place.pieces(0, place.size())
            with target.open("wb") as file:
                file.writelines(pieces)
        else:
            shutil.copyfile(place, target)
        with target.open("rb+") as file:
            os.fsync(file.fileno())
