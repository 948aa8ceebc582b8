"""Removes from the cache what nothing needs, and never what a running job has open or is building."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokenloom.cache.cache import Cache
from tokenloom.cache.inventory import CachedStore, Inventory, Item, modified, take_inventory
from tokenloom.cache.lease import LEASE_HOURS, cleaning, oldest_start
from tokenloom.errors import TokenloomError
from tokenloom.storage.downloads import ABANDONED_SECONDS

# A job creates the file of its lease's lock a moment before it locks it.
_SETTLED_SECONDS = 60
_AREAS = ("stores", "shards", "tmp", "indexes", "downloads", "scans", "locks")


@dataclass(frozen=True)
class Pruned:
    """What a pruning removes, and what it keeps for a reason that the user should hear."""

    items: list[Item] = field(default_factory=list)
    """Everything that is removed."""
    stores: list[CachedStore] = field(default_factory=list)
    """Those among the items."""
    in_use: list[CachedStore] = field(default_factory=list)
    """Old enough to go, but open in a running job."""
    unreadable: list[CachedStore] = field(default_factory=list)
    """Kept, with a damaged manifest. What they need is unknown, so all shards, tokenizers and indexes stay."""
    unfinished: list[Item] = field(default_factory=list)
    """Kept: the shards of runs that stopped before they made a store, and that the next run goes on from."""


def prune(
    cache: Cache,
    *,
    unused: bool = True,
    unfinished: bool = False,
    older_than: float | None = None,
    keys: Sequence[str] = (),
    dry_run: bool = False,
) -> Pruned:
    """Removes stores, and whatever only they need.

    A store goes if its key starts with one of `keys`, or if it was last used over `older_than` seconds ago. `unused`
    adds all else that no store needs, but the shards of unfinished runs only if they are as old, or with `unfinished`.
    """
    if not any((cache.root / area).is_dir() for area in _AREAS):
        _named([], keys, {})  # raises for any key, since there is no store
        return Pruned()
    # Jobs that start wait while things are renamed, but not while they are deleted.
    with contextlib.ExitStack() as afterwards, cleaning(cache) as turn:
        chosen = _choose(cache, take_inventory(cache), turn.held, unused, unfinished, older_than, keys)
        if dry_run or not chosen.items:
            return chosen
        trash = afterwards.enter_context(cache.scratch("removed"))
        for number, item in enumerate(chosen.items):  # stores come first, so none is ever left without its shards
            turn.confirm()
            with contextlib.suppress(FileNotFoundError):
                if item.area == "locks":
                    with cache.lock(item.path.name, wait=False) as free, contextlib.suppress(PermissionError):
                        if free:
                            item.path.unlink()
                else:
                    item.path.rename(trash / str(number))
        for store in chosen.stores:
            (cache.root / "used" / store.key).unlink(missing_ok=True)
        return chosen


def _choose(
    cache: Cache,
    inventory: Inventory,
    held: Mapping[str, Path],
    unused: bool,
    unfinished: bool,
    older_than: float | None,
    keys: Sequence[str],
) -> Pruned:
    """Decides what goes. `held` has the names that running jobs have leased."""
    # 1. Stores go by key or by age, unless they are leased.
    now = time.time()
    old = [store for store in inventory.stores if older_than is not None and now - store.last_used > older_than]
    going = {store.key: store for store in _named(inventory.stores, keys, held) + old if store.key not in held}
    kept = [store for store in inventory.stores if store.key not in going]
    unreadable = [store for store in kept if store.manifest is None]
    needed = {item for store in kept for item in store.needs}
    released = {item for store in going.values() for item in store.needs}

    # 2. Shards that no store has yet stay, so that an interrupted run can go on.
    def is_spared(item: Item) -> bool:
        """Whether it is a shard of an unfinished run, and was not asked for."""
        if item.area != "shards" or item in needed or item in released or item.owner in held or unreadable:
            return False
        return not unfinished and (older_than is None or now - modified(item.path) <= older_than)

    spared = list(filter(is_spared, inventory.items))
    staying = needed.union(spared)

    # No lease names downloads and scans, but each use renews their time. A job scans shortly before it takes its lease.
    unused_before = oldest_start(held) - ABANDONED_SECONDS

    # 3. All else goes if it is not leased, not staying, and either unused or freed by a store that goes.
    def goes(item: Item) -> bool:
        if item.area == "stores":
            return item.path.name in going
        if item.owner in held:
            return False
        if item.area in ("downloads", "scans"):
            return unused and (not held or modified(item.path) < unused_before)
        if item.area == "tmp":
            return unused
        if item.area == "locks":
            if not unused or (item.owner == "lease" and now - modified(item.path) < _SETTLED_SECONDS):
                return False
            with cache.lock(item.path.name, wait=False) as free:
                return free
        return not unreadable and item not in staying and (unused or item in released)

    in_use = [store for store in old if store.key in held]
    return Pruned(
        list(filter(goes, inventory.items)), list(going.values()), in_use, unreadable, spared if unused else []
    )


def _named(stores: list[CachedStore], keys: Sequence[str], held: Mapping[str, Path]) -> list[CachedStore]:
    """The one store that each prefix of a key names. Raises for none, for several, and for one in use."""
    found = []
    for key in keys:
        matches = [store for store in stores if key and store.key.startswith(key)]
        if not matches:
            raise TokenloomError(f'No store has a key that starts with "{key}". `tokenloom cache` lists them.')
        if len(matches) > 1:
            raise TokenloomError(f'{len(matches)} stores have a key that starts with "{key}". Give more of it.')
        if matches[0].key in held:
            raise TokenloomError(
                f"The store {matches[0].key} is open in a running job. Remove it once that has ended. A job that was "
                f"killed on another machine counts as running for {LEASE_HOURS} hours, or until you delete "
                f"{held[matches[0].key]}."
            )
        found += matches
    return found
