"""The cache folder: where things go in it, its locks, and the indexes that layouts keep there."""

import contextlib
import errno
import functools
import os
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom.arrays import Array
from tokenloom.cache.index import check_index, open_index, save_page_checksums
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.hashing import digest
from tokenloom.storage.disk import make_folder, scratch, write_synced
from tokenloom.storage.downloads import DEFAULT_LIMIT, Downloads
from tokenloom.storage.local import LocalPath
from tokenloom.storage.locate import locate
from tokenloom.storage.location import Location, NotLocal
from tokenloom.storage.locks import locked
from tokenloom.store import npy
from tokenloom.store.checksummed_json import seal, unseal
from tokenloom.store.paged import IndexArray

Allocate = Callable[[int], Array]
Build = Callable[[Allocate], dict[str, Array]]


@dataclass(frozen=True)
class Cache:
    """A cache folder, of which the part that machines can share may be on object storage."""

    root: Path
    """A local folder. It has the locks, the leases, the indexes and the downloads."""
    shared_dir: str | None = None
    """Where shards, stores and tokenizers are, if not in `root`."""
    download_bytes: int = DEFAULT_LIMIT

    @classmethod
    def at(cls, cache_dir: str | None, base: Path, download_bytes: int | None = None) -> "Cache":
        """The cache that `cache_dir` names, or else TOKENLOOM_CACHE, or else the user's.

        The first of the three that is a path becomes `root`. A URL before it becomes `shared_dir`.
        """
        limit = download_bytes or DEFAULT_LIMIT
        shared_dir = None
        for written, start in ((cache_dir, base), (os.environ.get("TOKENLOOM_CACHE"), Path.cwd())):
            if written:
                try:
                    return cls(locate(_with_home(written), start).as_path(), shared_dir, limit)
                except NotLocal:
                    shared_dir = shared_dir or written
        return cls(_user_cache(), shared_dir, limit)

    @functools.cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.root, self.download_bytes)

    def locate(self, written: str, base: Path = Path()) -> Location:
        """A path or a URL whose downloads are kept in this cache."""
        return locate(written, base, self.downloads)

    @functools.cached_property
    def shared(self) -> Location:
        """The folder of the shards, stores and tokenizers."""
        return self.locate(self.shared_dir) if self.shared_dir else LocalPath(self.root)

    @property
    def is_one_folder(self) -> bool:
        """Whether everything is in `root`, so that its locks and leases are seen by all who use the cache."""
        return self.shared_dir is None

    def store(self, key: str) -> Location:
        return self.shared / "stores" / key

    def shard(self, name: str) -> Location:
        return self.shared / "shards" / name

    def tokenizer(self, fingerprint: str) -> Location:
        return self.shared / "tokenizers" / fingerprint

    def scratch(self, label: str) -> contextlib.AbstractContextManager[Path]:
        """A temporary folder from which things can be renamed into the cache."""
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
                        self._build_index(LocalPath(target), build)
            except OSError:
                return build(_in_memory)
        mend = functools.cache(functools.partial(self._mend_index, target, build))
        try:
            return open_index(target, mend)
        except (npy.Damaged, OSError):
            return mend()

    def _mend_index(self, target: Path, build: Build) -> dict[str, Array]:
        """Builds a damaged index again, in memory if the cache cannot be written."""
        with contextlib.suppress(OSError), self.lock(target.name):
            with contextlib.suppress(npy.Damaged):  # another process may have mended it
                return check_index(target)
            message = f"{target}: this index was damaged, and is built again. If that recurs, check the disk."
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            LocalPath(target).withdraw(self.root / "tmp")
            self._build_index(LocalPath(target), build)
            return check_index(target)
        return build(_in_memory)

    def shared_index(self, fingerprint: str, what: object, build: Build) -> Mapping[str, IndexArray]:
        """As `index`. A cache on object storage keeps it too, so that one machine builds it for all."""
        if self.is_one_folder:
            return self.index(fingerprint, what, build)
        target = self.shared / "indexes" / f"{fingerprint}-{digest(what)}"

        def fetch_or_build(allocate: Allocate) -> dict[str, Array]:
            if target.is_published():
                listed, _ = unseal(target / "index.json", dict[str, npy.ArrayInfo])
                return {key: npy.open_listed(target / f"{key}.npy", info) for key, info in listed.items()}
            arrays = build(allocate)
            with contextlib.suppress(TokenloomError, OSError):  # the credentials may allow only reading
                self._build_index(target, lambda _: arrays, page_checksums=False)
            return arrays

        return self.index(fingerprint, what, fetch_or_build)

    def _build_index(self, target: Location, build: Build, page_checksums: bool = True) -> None:
        """Builds and publishes an index. Its large working arrays are maps of temporary files."""
        with self.scratch(target.name) as folder, self.scratch(target.name) as spill:

            def allocate(size: int) -> Array:
                if size < 1 << 24:
                    return np.empty(size, np.int64)
                path = spill / str(len(os.listdir(spill)))
                with path.open("wb") as file:  # not sparse: a map of a sparse file on a full disk kills the process
                    for _ in range(0, size * 8, 1 << 22):
                        file.write(bytes(1 << 22))
                return np.asarray(np.memmap(path, np.int64, "r+", shape=(size,)))

            listed = {}
            for key, array in build(allocate).items():
                listed[key] = npy.write(folder / f"{key}.npy", array)
                if page_checksums:
                    save_page_checksums(folder, key, np.ascontiguousarray(array))
            write_synced(folder / "index.json", seal(listed)[0])
            target.publish(folder)


def _in_memory(size: int) -> Array:
    return np.empty(size, np.int64)


def _with_home(written: str) -> str:
    """Expands a leading ~, and raises where there is no such home, as for many users of containers."""
    expanded = os.path.expanduser(written)
    if expanded.startswith("~"):
        raise _no_home(written)
    return expanded


def _no_home(written: str) -> TokenloomError:
    return TokenloomError(f"{written}: there is no such home folder. Set cache_dir or TOKENLOOM_CACHE to a full path.")


def _user_cache() -> Path:
    """The default cache. It is private, since it holds the tokens of files that others may not read."""
    import platformdirs

    try:
        root = Path(_with_home(platformdirs.user_cache_dir("tokenloom", appauthor=False, opinion=False))).absolute()
    except RuntimeError:
        raise _no_home("~/.cache/tokenloom") from None
    with contextlib.suppress(OSError):  # whatever writes to it says why it cannot
        make_folder(root, mode=0o700)
        if not root.is_symlink() and root.stat().st_mode & 0o077:  # a link there is the user's own choice
            root.chmod(0o700)
    return root
