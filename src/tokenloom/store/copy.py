"""Writes a store as one folder that needs nothing outside it."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.store.manifest import Manifest, read_manifest
from tokenloom.store.npy import Damaged
from tokenloom.store.publish import _sync, publish, scratch, write_synced
from tokenloom.store.sealed import seal
from tokenloom.store.store import Folder
from tokenloom.store.verify import Verifier

_LONGEST_NAME = 200


def folder_name(source: str) -> str:
    """One harmless part of a path, and another for each source: `a/b` is `a%2Fb`, and `..` is `%2E%2E`."""

    def escaped(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found.group().encode(errors="surrogatepass"))

    name = re.sub(r"[^\w.+-]|^\.|\.\Z", escaped, source)
    return name if len(name.encode()) <= _LONGEST_NAME else f"{name[:40]}~{digest(source)}"


def refuse_foreign(target: Path) -> None:
    """Raises unless the place is free, an empty folder or a store."""
    free = not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir()))
    if not free and not (target / "manifest.json").is_file():
        raise TokenloomError(f"{target}: exists and is not a store. Choose a new or empty folder.")


def copy_store(folder: Folder, target: Path) -> bool:
    """Returns False where the same store is there already. Never replaces anything."""
    refuse_foreign(target)
    if (target / "manifest.json").exists():
        _require_same(folder.manifest, target)
        (verifier := Verifier()).standalone(target)
        for fault in verifier.faults:
            raise TokenloomError(f"{fault.folder / fault.file}: {fault.problem}. Remove {target} and run again.")
        return False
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
    _require_same(folder.manifest, target)  # another process may have been first
    return True


def _require_same(manifest: Manifest, target: Path) -> None:
    try:
        found = read_manifest(target)
    except Damaged:
        raise TokenloomError(f"{target}: has a manifest.json that is no sound store's. Choose a new folder.") from None
    facts = [(one.shards, one.splits, one.tokenizer.fingerprint) for one in (manifest, found)]
    if facts[0] != facts[1]:
        raise TokenloomError(f"{target}: holds another store. Remove it, or choose a new folder.")


def _fill(copy: Path, folder: Folder) -> None:
    shared = {folder.shard_path(number) for number in range(len(folder.manifest.shards))} | {folder.tokenizer_path}
    own = [path for path in folder.path.iterdir() if path.name not in ("manifest.json", "shards", "tokenizers")]
    for path in own:
        _copy(path, copy / path.name)
    for path in sorted(shared):
        _copy(path, copy / path.relative_to(folder.root))
    for name in ("shards", "tokenizers"):
        _sync(copy / name)
    write_synced(copy / "manifest.json", seal(folder.manifest)[0])
    (verifier := Verifier()).standalone(copy)
    for fault in verifier.faults:
        original = folder.path if fault.folder == copy else folder.root / fault.folder.relative_to(copy)
        raise Damaged(original / fault.file, fault.problem)


def _copy(path: Path, target: Path) -> None:
    """What is missing is left for the check of the copy to name."""
    if path.is_dir():
        target.mkdir(parents=True)
        for inner in path.iterdir():
            _copy(inner, target / inner.name)
        _sync(target)
        return
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(path, target)
        with target.open("rb+") as file:
            os.fsync(file.fileno())
