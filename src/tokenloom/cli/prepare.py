"""`tokenloom prepare`: fills the cache, and says what each source gave."""

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.failures import FOUND
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, say, say_json, say_table, size
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe
    from tokenloom.sources.open_source import OpenSource
    from tokenloom.sources.stores import SourceStores
    from tokenloom.storage.location import Location
    from tokenloom.store.files import StoreFiles

_RAY_ADDRESS = re.compile(r"auto|local|ray://.+|[^/]+:[0-9]+")
_ALWAYS_COUNTED = ("records", "filtered", "skipped", "dropped", "duplicates")


@takes_recipe
def prepare(
    recipe: "Recipe",
    check: Annotated[bool, typer.Option("--check", help="Do no work: say hit or miss. Exits 1 on a miss.")] = False,
    left_out: Annotated[bool, typer.Option("--left-out", help="List skipped, dropped and changed records.")] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Also write a store, here or at a URL.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Tokenize on Ray: HOST:PORT, auto, or a new local one.")
    ] = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Build only this share of the shards.")] = None,
    as_json: Json = False,
) -> int:
    """Tokenize what the cache lacks."""
    from tokenloom.sources.stores import SourceStores

    if part is not None and (check or out or left_out):
        raise TokenloomError("--part makes no store, so --check, --out and --left-out go with the last `prepare`.")
    if check:
        if out or left_out:
            raise TokenloomError("--check does no work, so it goes with neither --out nor --left-out. Keep one.")
        return _check(SourceStores(recipe), as_json)
    with contextlib.ExitStack() as stack:
        if ray is None:
            sources = SourceStores(recipe)
        else:
            from tokenloom.preparing.ray.driver import OnRay

            sources = SourceStores(recipe, stack.enter_context(OnRay(ray or "local")))
        return _prepare_all(sources, out, left_out, as_json) if part is None else _prepare_part(sources, part, as_json)


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """Gives a bare --ray its value, since typer has no option whose value may be left out."""
    following = [*arguments[1:], ""]
    return [
        "--ray=local" if argument == "--ray" and not _RAY_ADDRESS.fullmatch(following[place]) else argument
        for place, argument in enumerate(arguments)
    ]


def _prepare_part(sources: "SourceStores", text: str, as_json: bool) -> int:
    """Builds one part's share of each source's shards, and no store."""
    from tokenloom.preparing.parts import Part

    part = Part.parse(text)
    results = dict[str, dict[str, Any]]()
    for name in sources.stored():
        job = sources.job(name)
        if job is None or job.path.is_published():
            results[name] = {"status": "hit", "shards_built": 0}
            line = "hit"
        else:
            mine, tasks, built = sources.build_part(job, part)
            results[name] = {"status": "part", "tasks": mine, "all_tasks": tasks, "shards_built": built}
            line = f"part {part} is done: {mine:,} of {count(tasks, 'task')}, {count(built, 'new shard')}"
        if not as_json:
            say(f"{name}: {line}")
    if as_json:
        say_json({"cache": sources.cache.shared, "part": str(part), "sources": results})
    elif any(result["status"] == "part" for result in results.values()):
        say("Once every part is done, run the same command without --part.")
    return 0


def _prepare_all(sources: "SourceStores", out: str | None, left_out: bool, as_json: bool) -> int:
    """Builds every store, writes any copies, and reports on each source."""
    from tokenloom.kinds.table import kind_named
    from tokenloom.store.copy import copy_store

    recipe = sources.recipe
    targets = _targets(sources, out)
    opened = {}
    seconds = {}
    for name in sources.stored():
        began = time.perf_counter()
        opened[name] = sources.open(name, quiet=left_out)
        seconds[name] = time.perf_counter() - began
    opened = sources.narrow(opened)
    results: dict[str, dict[str, Any]] = {}
    for name, source in recipe.ordered():
        if (synthetic := source.synthetic_keys) is not None:
            results[name] = {"status": "synthetic", "tokens": synthetic.tokens}
            if not as_json:
                say(f"{name}: synthetic, {count(synthetic.tokens, 'token')}")
            continue
        folder = opened[name].folder
        results[name] = _describe(opened[name], seconds[name])
        if name in targets:
            written = copy_store(folder, targets[name], kind_named(folder.manifest.kind).compact)
            results[name] |= {"out": targets[name], "out_written": written}
        if not as_json:
            _print(name, results[name])
            for file, line, why in _records_left_out(folder) if left_out else ():
                say(f"  {file}:{line}: {why}")
        elif left_out:
            results[name]["left_out"] = [
                {"file": f, "line": line, "why": why} for f, line, why in _records_left_out(folder)
            ]
    if as_json:
        say_json({"cache": sources.cache.shared, "sources": results})
    return 0


def _records_left_out(folder: "StoreFiles") -> Iterator[tuple[str, int, str]]:
    yield from folder.left_out()
    for file, line, why in folder.left_out("changed"):
        yield file, line, f"changed: {why}"


def _targets(sources: "SourceStores", written: str | None) -> "dict[str, Location]":
    """Where each store goes. A place that is taken is refused before hours of work, not after."""
    if written is None:
        return {}
    from tokenloom.store.copy import folder_name, refuse_foreign

    names = sources.stored()
    out = sources.cache.locate(written)
    if not names:
        raise TokenloomError("Synthetic sources have no store, so --out has nothing to write. Leave it out.")
    if len(names) > 1 and (out / "manifest.json").is_file():
        raise TokenloomError(f"{out}: holds one store, and this recipe has {len(names)}. Choose another folder.")
    targets = {name: out / folder_name(name) if len(names) > 1 else out for name in names}
    for target in targets.values():
        refuse_foreign(target)
    return targets


def _describe(opened: "OpenSource", seconds: float) -> dict[str, Any]:
    from tokenloom.store.store import stores_of

    folder = opened.folder
    manifest = opened.folder.manifest
    splits = {
        split: {"documents": len(store), "tokens": store.num_tokens, "bytes_per_token": store.bytes_per_token}
        for split, store in stores_of(folder).items()
    }
    # Where shards were reused, the time belongs to an unknown part of the text.
    whole = opened.built == len(manifest.shards) and seconds > 0
    return {
        "status": "hit" if opened.hit else "built",
        "store": folder.path if len(folder.places) == 1 else folder.places,
        "kind": manifest.kind,
        "tokenizer": manifest.tokenizer.name,
        "engine": manifest.engine,
        "files": len(manifest.files),
        "shards": len(manifest.shards),
        "shards_built": opened.built,
        "seconds": seconds,
        "bytes_per_second": sum(split.bytes for split in manifest.splits.values()) / seconds if whole else None,
        "tokens_per_second": sum(shard.tokens for shard in manifest.shards) / seconds if whole else None,
        "splits": splits,
        "counts": dict.fromkeys(_ALWAYS_COUNTED, 0) | manifest.counts | opened.tables.counts,
        "notes": manifest.notes,
    }


def _print(name: str, result: dict[str, Any]) -> None:
    rate = ""
    if result["bytes_per_second"] is not None:
        text = f"{size(result['bytes_per_second'])}/s, " if result["bytes_per_second"] else ""
        rate = f" ({text}{result['tokens_per_second']:,.0f} tokens/s)"
    say(f"{name}: {result['status']} in {result['seconds']:.2f} s{rate}")
    rows = [
        [split, f"{found['documents']:,}", f"{found['tokens']:,}", f"{ratio:.2f}" if ratio else "-"]
        for split, found in result["splits"].items()
        for ratio in [found["bytes_per_token"]]
    ]
    say_table([["split", "documents", "tokens", "bytes/token"], *rows], "<>>>", "  ")
    say("  " + ", ".join(f"{number:,} {what.replace('_', ' ')}" for what, number in result["counts"].items()))
    shards = f"{count(result['shards'], 'shard')} ({result['shards_built']:,} new)"
    say(f"  {result['kind']} from {count(result['files'], 'file')} in {shards}")
    say(f"  tokenizer {result['tokenizer']}, engine {result['engine']}")
    for note in result["notes"]:
        say(f"  note: {note}")
    if "out" in result:
        say(f"  {'written to' if result['out_written'] else 'already in'} {result['out']}")


def _check(sources: "SourceStores", as_json: bool) -> int:
    """Says whether each source is a hit, and what changed for a miss."""
    from tokenloom.batch.run_source import TablesMissing
    from tokenloom.kinds.table import kind_named
    from tokenloom.store.manifest import read_manifest

    results: dict[str, dict[str, Any]] = {}
    for name in sources.stored():
        job = sources.job(name)
        if job is not None and not job.path.is_published():
            results[name] = {"status": "miss", "changes": job.history.changes()}
        else:
            kind = (read_manifest(job.path) if job else sources.open_stores(name).manifest).kind
            results[name] = {"status": "hit", "changes": []}
            try:
                if kind_named(kind).has_costly_tables(sources.recipe):
                    sources.open(name, build=False, quiet=True)
            except TablesMissing:
                results[name] = {"status": "miss", "changes": ["the encoder has not run on these texts"]}
    hit = all(result["status"] == "hit" for result in results.values())
    if as_json:
        say_json({"hit": hit, "cache": sources.cache.shared, "sources": results})
    else:
        for name, result in results.items():
            say(f"{name}: {result['status']}")
            for change in result["changes"]:
                say(f"  {change}")
    return 0 if hit else FOUND
