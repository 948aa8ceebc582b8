"""Opens stores, in a cache or elsewhere, so that they hold a lease, and take a new one after they are pickled."""

import functools
from dataclasses import replace

from tokenloom.cache.cache import Cache
from tokenloom.cache.lease import Lease
from tokenloom.errors import TokenloomError
from tokenloom.storage.location import Location
from tokenloom.store.files import StoreFiles
from tokenloom.store.join import join


def open_cached(cache: Cache, key: str, files: list[str], lease: Lease) -> StoreFiles:
    """Opens a store that `lease` already names. `files` are today's names of its inputs."""
    opened = StoreFiles.open(cache.store(key), cache.shared, files, lease)
    return replace(opened, reopen=functools.partial(reopen_cached, cache, key, files))


def open_standalone(cache: Cache, paths: list[Location], lease: Lease | None = None) -> StoreFiles:
    """Opens stores that have their own shards, as one. The cache keeps what joining them takes."""
    lease = lease or Lease(cache)
    parts = [StoreFiles.open(path, path, lease=lease) for path in paths]
    if len(parts) == 1:
        return parts[0]
    lease.add(split.fingerprint for part in parts for split in part.manifest.splits.values())
    return replace(join(parts, cache.shared_index), reopen=functools.partial(open_standalone, cache, paths))


def reopen_cached(cache: Cache, key: str, files: list[str], lease: Lease | None = None) -> StoreFiles:
    """Leases and opens the store that a pickle refers to."""
    lease = lease or Lease(cache)
    lease.add([key])
    if not cache.store(key).is_published():
        raise TokenloomError(
            f"{cache.store(key)}: this store was in the cache when it was pickled, and is not there now. Make the "
            "loader or store from its recipe here."
        )
    opened = open_cached(cache, key, files, lease)
    lease.add(split.fingerprint for split in opened.manifest.splits.values())
    return opened
