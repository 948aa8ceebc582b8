"""The cache folder: where things go in it, its locks, and the indexes that layouts keep there."""

import contextlib
import errno
import functools
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array
from tokenloom.cache.index import check_index, note_pages, open_index
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.hashing import digest
from tokenloom.storage.downloads import USUAL_LIMIT, Downloads
from tokenloom.storage.folders import make_folder
from tokenloom.storage.locks import locked
from tokenloom.storage.publish import publish, published, scratch, withdraw, write_synced
from tokenloom.storage.remote_folder import Place, Url
from tokenloom.storage.urls import is_url
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.paged import IndexArray

Allocate = Callable[[int], Array]
Build = Callable[[Allocate], dict[str, Array]]


@dataclass(frozen=True)
class Cache:
    root: Path
    """A local folder. It has everything, unless shards, stores and tokenizers are on object storage."""
    remote: str | None = None
    download_bytes: int = USUAL_LIMIT

    @classmethod
    def at(cls, cache_dir: str | None, base: Path, download_bytes: int | None = None) -> "Cache":
        named = [(base, cache_dir), (Path.cwd(), os.environ.get("TOKENLOOM_CACHE"))]
        system = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
        named.append((Path.cwd(), os.path.join(os.environ.get("XDG_CACHE_HOME") or system or "~/.cache", "tokenloom")))
        first = next(chosen for _, chosen in named if chosen)
        base, chosen = next((base, chosen) for base, chosen in named if chosen and not is_url(chosen))
        try:
            root = base / Path(chosen).expanduser()
        except RuntimeError:  # a container's user may have no home
            raise TokenloomError(
                f"{chosen}: there is no such home folder. Set cache_dir or TOKENLOOM_CACHE to a full path."
            ) from None
        if chosen is named[-1][1]:
            _make_private(root)
        return cls(root, first if is_url(first) else None, download_bytes or USUAL_LIMIT)

    @functools.cached_property
    def _downloads(self) -> Downloads:
        return Downloads(self.root, self.download_bytes)

    def url(self, text: str) -> Url:
        return Url(text.rstrip("/"), self._downloads)

    @property
    def shared(self) -> Place:
        """Where shards, stores and tokenizers are."""
        return self.root if self.remote is None else self.url(self.remote)

    def store(self, key: str) -> Place:
        return self.shared / "stores" / key

    def shard(self, name: str) -> Place:
        return self.shared / "shards" / name

    def scratch(self, label: str) -> contextlib.AbstractContextManager[Path]:
        return scratch(self.root / "tmp", label)

    def lock(self, name: str, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        return locked(self.root / "locks" / name, wait)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into a message."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                remedy = f"Free some space (`tokenloom cache --prune --cache-dir {shlex.quote(str(self.root))}`)"
            elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                remedy = "Make it writable"
            else:
                remedy = "Check that it is a folder on a working file system"
            raise TokenloomError(
                f"{self.root}: cannot write to the cache ({error.strerror or error}). {remedy}, or set cache_dir or "
                "TOKENLOOM_CACHE to another folder. Finished shards are kept."
            ) from error

    def index(self, fingerprint: str, what: object, build: Build) -> Mapping[str, IndexArray]:
        """Arrays that follow from a store's content and `what`. They are built once, and again if they are damaged.

        Without a writable cache, they are built in memory.
        """
        target = self.root / "indexes" / f"{fingerprint}-{digest(what)}"
        if not target.is_dir():
            try:
                with self.lock(target.name):
                    if not target.is_dir():
                        self._build_index(target, build)
            except OSError:
                return build(_in_memory)
        mend = functools.cache(functools.partial(self._mend_index, target, build))
        try:
            return open_index(target, mend)
        except (npy.Damaged, OSError):
            return mend()

    def _mend_index(self, target: Path, build: Build) -> dict[str, Array]:
        with contextlib.suppress(OSError), self.lock(target.name):
            with contextlib.suppress(npy.Damaged):  # another process may have mended it
                return check_index(target)
            message = f"{target}: this index was damaged, and is built again. If that recurs, check the disk."
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            withdraw(target, self.root / "tmp")
            self._build_index(target, build)
            return check_index(target)
        return build(_in_memory)

    def shared_index(self, fingerprint: str, what: object, build: Build) -> Mapping[str, IndexArray]:
        """As `index`. A cache on object storage keeps it too, so that one machine builds it for all."""
        if self.remote is None:
            return self.index(fingerprint, what, build)
        target = self.shared / "indexes" / f"{fingerprint}-{digest(what)}"

        def fetch_or_build(allocate: Allocate) -> dict[str, Array]:
            if published(target):
                listed, _ = unseal(target / "index.json", dict[str, npy.ArrayInfo])
                return {key: npy.open_listed(target / f"{key}.npy", info) for key, info in listed.items()}
            arrays = build(allocate)
            with contextlib.suppress(TokenloomError, OSError):  # the credentials may allow only reading
                self._build_index(target, lambda _: arrays)
            return arrays

        return self.index(fingerprint, what, fetch_or_build)

    def _build_index(self, target: Place, build: Build) -> None:
        with self.scratch(target.name) as folder, self.scratch(target.name) as spill:

            def allocate(size: int) -> Array:
                if size < 1 << 24:
                    return np.empty(size, np.int64)
                path = spill / str(len(os.listdir(spill)))
                with path.open("wb") as file:  # real blocks: a map of a sparse file on a full disk kills the process
                    for _ in range(0, size * 8, 1 << 22):
                        file.write(bytes(1 << 22))
                return np.asarray(np.memmap(path, np.int64, "r+", shape=(size,)))

            listed = {}
            for key, array in build(allocate).items():
                listed[key] = npy.write(folder / f"{key}.npy", array)
                if isinstance(target, Path):
                    note_pages(folder, key, np.ascontiguousarray(array))
            write_synced(folder / "index.json", seal(listed)[0])
            publish(folder, target)


def _in_memory(size: int) -> Array:
    return np.empty(size, np.int64)


def _make_private(root: Path) -> None:
    """The default cache holds the tokens of files that others may not read. A link there is the user's own choice."""
    with contextlib.suppress(OSError):  # whatever writes to it says why it cannot
        make_folder(root, mode=0o700)
        if not root.is_symlink() and root.stat().st_mode & 0o077:
            root.chmod(0o700)
