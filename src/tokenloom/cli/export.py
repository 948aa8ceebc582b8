"""`tokenloom export`: writes the tokens of each source and split in another tool's format."""

from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.failures import tell
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, say, say_json, say_table
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe


@takes_recipe
def export(
    recipe: "Recipe",
    to: Annotated[str, typer.Option(metavar="FORMAT", help="megatron, llmc or bin.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Default: uint16, or else 32 bits.")] = None,
    file_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens in one llmc file.")] = None,
    without_mask: Annotated[bool, typer.Option("--without-mask", help="Export chat, and lose its loss mask.")] = False,
    as_json: Json = False,
) -> None:
    """Write the tokens for Megatron, llm.c or nanoGPT."""
    from tokenloom.sources.stores import SourceStores
    from tokenloom.storage.locate import locate
    from tokenloom.store.foreign.export import Export
    from tokenloom.store.vocabulary import shared_vocabulary

    folder = locate(out).as_path("export writes to a local folder. Name one, and upload it afterwards.")
    job = Export(to, folder, dtype, file_tokens, without_mask)
    sources = SourceStores(recipe)
    if not sources.stored():
        raise TokenloomError("Synthetic sources have no store, so there is nothing to export. Add a source of data.")
    for name, source in recipe.ordered():
        _require_sequences(name, source.kind)
        if source.synthetic is not None:
            tell(f'warning: Source "{name}" is synthetic, and is left out.')
    folders = {name: opened.folder for name, opened in sources.open_all().items()}
    for name, store in folders.items():
        _require_sequences(name, store.manifest.kind)
    shared_vocabulary(sources.definition, folders)
    results = job.run(folders)
    if as_json:
        say_json({"format": to, "out": job.out, "sources": results})
        return
    for name, result in results.items():
        say(f"{name}: {to}, {result.dtype}")
        rows = [["split", "documents", "tokens", "files"]]
        for split, found in result.splits.items():
            files = ", ".join(map(str, found.files))
            if len(found.files) > 2:
                files = f"{found.files[0]} and {count(len(found.files) - 1, 'more file')}"
            rows.append([split, f"{found.documents:,}", f"{found.tokens:,}", files])
        say_table(rows, "<>><", "  ")


def _require_sequences(name: str, kind_name: str | None) -> None:
    from tokenloom.kinds.kind import SEQUENCES
    from tokenloom.kinds.table import kind_named

    if kind_name is not None and (kind := kind_named(kind_name)).batches != SEQUENCES:
        hint = kind.as_sequences or "Leave it out of the recipe."
        raise TokenloomError(f'Source "{name}" is {kind.name}, and token files hold only plain sequences. {hint}')
