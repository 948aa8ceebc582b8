"""`tokenloom cache`: lists the stores in the cache, and removes what is not needed."""

import datetime
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.failures import tell
from tokenloom.cli.options import Json
from tokenloom.cli.output import count, say, say_json, say_table, size
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.cache.cache import Cache
    from tokenloom.cache.inventory import CachedStore, Item
    from tokenloom.cache.prune import Pruned

_NOUNS = {
    "stores": "store",
    "shards": "shard",
    "tokenizers": "tokenizer",
    "indexes": "index",
    "downloads": "download",
    "scans": "scan",
    "tmp": "temporary folder",
    "locks": "lock",
}
_KEY_SHOWN = 8
_NAME_SHOWN = 24
_DAY = 86_400


def cache(
    recipe: Annotated[Path | None, typer.Argument(metavar="[RECIPE]", help="Use this recipe's cache.")] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove what no store needs.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="With --prune: also the shards of runs that made no store.")
    ] = False,
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", min=0, help="With --prune: also stores not used for this long.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Remove the store whose key starts so.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    cache_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The cache. Default: TOKENLOOM_CACHE, else the user's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the cache's stores, or remove what is unused."""
    from tokenloom.cache import prune as pruning
    from tokenloom.cache.cache import Cache

    if (unfinished or older_than is not None) and not prune:
        flag = "--unfinished" if unfinished else "--older-than"
        raise TokenloomError(f"{flag} says what --prune removes. Add --prune, and --dry-run to look first.")
    if dry_run and not (prune or remove):
        raise TokenloomError("--dry-run says what --prune or --remove would do. Add one of them.")
    place = Cache.at(cache_dir, Path.cwd())
    if recipe is not None and not cache_dir:
        from tokenloom.recipe import load_recipe

        if recipe.is_dir():
            raise TokenloomError(f"{recipe}: is a folder, not a recipe. To name a cache, use --cache-dir.")
        loaded = load_recipe(recipe)
        place = Cache.at(loaded.cache_dir, loaded.base)
    if not place.is_one_folder:
        raise TokenloomError(
            f"{place.shared}: nothing on object storage tells which stores running jobs have open, so it is not "
            f"listed or pruned. Use the service's own tools. For this machine's part, add --cache-dir {place.root}."
        )
    if not (prune or remove):
        _list(place, as_json)
        return
    seconds = None if older_than is None else older_than * _DAY
    pruned = pruning.prune(
        place, unused=prune, unfinished=unfinished, older_than=seconds, keys=remove or (), dry_run=dry_run
    )
    _report(place, pruned, dry_run, as_json)


def _describe(store: "CachedStore", in_use: bool | None) -> dict[str, Any]:
    """A store's entry in the JSON result. `in_use` is None where that cannot be told."""
    manifest = store.manifest
    return {
        "key": store.key,
        "source": manifest and manifest.source,
        "first_file": manifest and next(iter(manifest.files), None),
        "tokenizer": manifest and manifest.tokenizer.name,
        "documents": manifest and sum(split.documents for split in manifest.splits.values()),
        "tokens": manifest and sum(split.tokens for split in manifest.splits.values()),
        "bytes": store.bytes,
        "last_used": datetime.datetime.fromtimestamp(store.last_used).astimezone().isoformat(timespec="seconds"),
        "in_use": in_use,
        "damaged": manifest is None,
    }


def _totals(items: "Iterable[Item]") -> dict[str, dict[str, int]]:
    totals = {area: {"count": 0, "bytes": 0} for area in _NOUNS}
    for item in items:
        totals[item.area]["count"] += 1
        totals[item.area]["bytes"] += item.bytes
    return totals


def _summary(items: "list[Item]") -> str:
    parts = [count(total["count"], _NOUNS[area]) for area, total in _totals(items).items() if total["count"]]
    return f"{size(sum(item.bytes for item in items))} in {', '.join(parts)}" if parts else "nothing"


def _list(place: "Cache", as_json: bool) -> None:
    from tokenloom.cache.inventory import take_inventory
    from tokenloom.cache.lease import leased

    inventory = take_inventory(place)
    try:
        held = leased(place)
    except OSError:  # a lease can be tested only by one who may write
        held = None
    stores = [_describe(store, None if held is None else store.key in held) for store in inventory.stores]
    items = [item for item in inventory.items if item.area != "locks"]
    if as_json:
        total = sum(item.bytes for item in items)
        say_json({"cache": place.root, "bytes": total, "stores": stores, "totals": _totals(inventory.items)})
        return
    say(f"{place.root}: {_summary(items)}")
    rows = [["key", "source", "documents", "size", "last used", "in use"]]
    for store in stores:
        # Sources of many recipes share a name, which their first file tells apart.
        name = "(damaged)" if store["damaged"] else f"{store['source']} ({Path(store['first_file'] or '').name})"
        name = name if len(name) <= _NAME_SHOWN else name[: _NAME_SHOWN - 3] + "..."
        documents = "?" if store["damaged"] else f"{store['documents']:,}"
        when = store["last_used"][:16].replace("T", " ")
        in_use = {True: "yes", False: "no", None: "?"}[store["in_use"]]
        rows.append([store["key"][:_KEY_SHOWN], name, documents, size(store["bytes"]), when, in_use])
    if stores:
        say_table(rows, "<<>><<")


def _report(place: "Cache", pruned: "Pruned", dry_run: bool, as_json: bool) -> None:
    for store in pruned.unreadable:
        tell(
            f"warning: the manifest of store {store.key[:_KEY_SHOWN]} is damaged, so every shard stays. Run "
            f"`tokenloom verify RECIPE --repair` or `tokenloom cache --remove {store.key[:_KEY_SHOWN]}`."
        )
    if as_json:
        result = {"cache": place.root, "dry_run": dry_run, "bytes": sum(item.bytes for item in pruned.items)}
        result["unfinished"] = pruned.unfinished
        say_json(result | {"removed": pruned.items, "in_use": [store.key for store in pruned.in_use]})
        return
    say(f"{'Would remove' if dry_run else 'Removed'} {_summary(pruned.items)}.")
    for store in pruned.stores:
        say(f"  {store.key[:_KEY_SHOWN]}  {store.manifest.source if store.manifest else '(damaged)'}")
    for store in pruned.in_use:
        say(f"Kept {store.key[:_KEY_SHOWN]}: a running job has it open.")
    if pruned.unfinished:
        say(f"Kept {_summary(pruned.unfinished)} for `prepare` to go on from. --unfinished removes such shards too.")
