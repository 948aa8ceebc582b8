"""`tokenloom verify`: reads every stored byte, and with --repair builds again what is damaged."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.failures import FOUND
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, say, say_json, size

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe
    from tokenloom.sources.stores import SourceStores
    from tokenloom.store.verify import Fault

_NO_RAW_FILES = (
    "A store has no raw files to rebuild from. Copy it again, or remove it and run `tokenloom prepare --out` where "
    "the raw files are."
)


@takes_recipe
def verify(
    recipe: "Recipe",
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild what is damaged from the raw files.")] = False,
    as_json: Json = False,
) -> int:
    """Check every stored byte. Exits 1 if any is damaged."""
    from tokenloom.sources.stores import SourceStores

    sources = SourceStores(recipe)
    results = {}
    for name in sources.stored():
        results[name] = _verify(sources, name, repair)
        if not as_json:
            _print(name, results[name])
    sound = all(result["status"] in ("sound", "repaired") for result in results.values())
    if as_json:
        say_json({"sound": sound, "sources": results})
    elif not results:
        say("Synthetic sources have no store to verify.")
    return 0 if sound else FOUND


def _verify(sources: "SourceStores", name: str, mend: bool) -> dict[str, Any]:
    """Verifies one source, repairs it if asked, and returns its entry of the JSON result."""
    from tokenloom.sources import repair

    verdict = repair.verify(sources, name)
    built = 0
    seen: list[Fault] = []
    # Twice, because a store's indexes can be found only once its manifest is sound.
    for _ in range(2 if mend else 0):
        if fixable := [fault for fault in verdict.faults if repair.can_repair(sources, name, fault)]:
            built += repair.repair(sources, name, fixable)
            seen += fixable
            verdict = repair.verify(sources, name)
    repaired = [fault for fault in dict.fromkeys(seen) if fault not in verdict.faults]

    status = "repaired" if repaired else "sound"
    remedy = None
    if any(fault.part == "tokens" for fault in verdict.faults):
        status = "damaged"
        remedy = "Token files are read in place, and cannot be rebuilt. Copy them again."
    elif not all(repair.can_repair(sources, name, fault) for fault in verdict.faults):
        status = "damaged"
        remedy = _NO_RAW_FILES
    elif verdict.faults:
        status = "damaged"
        remedy = "Rebuilding did not help. Check the disk." if mend else "Run again with --repair."
    elif not verdict.prepared:
        status = "not prepared"
        remedy = "Run `tokenloom prepare`. With --check it says what changed."
    return {
        "status": status,
        "store": verdict.places[0] if len(verdict.places) == 1 else verdict.places,
        "files": verdict.files,
        "bytes": verdict.bytes,
        "faults": verdict.faults,
        "repaired": repaired,
        "shards_built": built,
        "remedy": remedy,
    }


def _print(name: str, result: dict[str, Any]) -> None:
    built = f", {count(result['shards_built'], 'shard')} rebuilt" if result["repaired"] else ""
    say(f"{name}: {result['status']} ({count(result['files'], 'file')}, {size(result['bytes'])} read{built})")
    for key, prefix in (("repaired", "repaired "), ("faults", "")):
        for fault in result[key]:
            say(f"  {prefix}{fault.part} {fault.folder.name}")
            say(f"    {fault.folder / fault.file}: {fault.problem}")
    if result["remedy"]:
        say(f"  {result['remedy']}")
