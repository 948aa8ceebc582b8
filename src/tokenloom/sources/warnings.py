"""The warnings that opening a store gives, and the questions that it asks where a default would lose much."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from tokenloom.batch.run_source import Tables
from tokenloom.errors import TokenloomError, printable
from tokenloom.kinds.token_checks import UNKNOWN, missing_key_message
from tokenloom.preparing.job import Job
from tokenloom.read.inputs import named_type
from tokenloom.recipe import Source
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import BY_FIELD

if TYPE_CHECKING:
    pass

_NAMED = 5


def _unknown_tokens(folder: StoreFiles, tables: Tables) -> tuple[int, int]:
    """How many there are, and among how many tokens."""
    unknown, tokens = tables.unknown_tokens()
    return unknown + folder.manifest.counts.get(UNKNOWN, 0), tokens + sum(one.tokens for one in folder.manifest.shards)


def ask_about_losses(name: str, source: Source, folder: StoreFiles, tables: Tables) -> None:
    """Whoever made a `store` has answered already."""
    unknown, tokens = _unknown_tokens(folder, tables)
    if source.store is None and (
        asked := missing_key_message(source, folder.manifest.counts | {UNKNOWN: unknown}, tokens)
    ):
        raise TokenloomError(f'Source "{name}": {asked}')


def list_warnings(source: Source, folder: StoreFiles, tables: Tables) -> Iterator[str]:
    """What the store lacks or has changed, unasked. Said on every hit too, since another job may have made it."""
    counts, splits = folder.manifest.counts, folder.manifest.splits
    if lost := counts.get("skipped", 0) + counts.get("dropped", 0):
        ((file, line, why),) = itertools.islice(folder.left_out(), 1)
        yield (
            f"{lost:,} of {counts['records']:,} records were left out. The first is {file}:{line}: "
            f"{why.rstrip('.')}. `tokenloom prepare --left-out` lists them all."
        )
    if changed := counts.get("changed"):
        ((file, line, why),) = itertools.islice(folder.left_out("changed"), 1)
        yield f"{changed:,} of {counts['records']:,} records are not kept whole. The first is {file}:{line}: {why}."
    if mended := counts.get("mended"):
        yield f"{mended:,} of {counts['records']:,} records hold half of a surrogate pair, which is read as U+FFFD."
    if source.tokens and source.tokens.separator is not None and counts["records"] == len(folder.manifest.files):
        yield f"separator: {source.tokens.separator} divides none of its files, so each is one document. Check the id."
    if source.sample and (documents := splits["train"].documents) < source.sample:
        yield f"sample: {source.sample:,} is more than the {documents:,} documents of train, so it takes them all."
    unknown, tokens = _unknown_tokens(folder, tables)
    if unknown and source.unknown_tokens is None:
        yield f"{unknown:,} of {tokens:,} tokens are the unknown token, in place of text that the tokenizer lacks."
    if BY_FIELD in counts and "train" not in splits:
        yield "each record's split field holds it out, so none is trained. To ignore that, set fields: {split: null}."
    yield from tables.warnings()


def _named_notes(job: Job) -> str:
    names = [name.rpartition("/")[2] for name in job.notes]
    return printable(", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""))


def with_notes(folder: StoreFiles, job: Job) -> StoreFiles:
    """Counts and names the files that are taken for notes. They are no part of the store's key, or of its manifest."""
    manifest = folder.manifest
    counts = manifest.counts | {"files_taken_for_notes": len(job.notes)}
    notes = [*manifest.notes, f"These files are taken for notes, and are not read: {_named_notes(job)}."]
    return replace(folder, manifest=msgspec.structs.replace(manifest, counts=counts, notes=notes))


def about_notes(job: Job) -> str | None:
    """Among files of plain text, a note may well be an article."""
    is_text = any(named_type(name)[0] == "text" for name in job.notes)
    if is_text and (job.source.format or named_type(job.all_inputs[0].name)[0]) == "text":
        return (
            f"left out what is taken for notes: {_named_notes(job)}. To read such a file, name it in a list of files."
        )
    return None
