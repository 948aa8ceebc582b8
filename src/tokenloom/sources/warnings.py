"""Warnings about an opened store, and errors for losses so large that the recipe must allow them explicitly."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from tokenloom.batch.run_source import Tables
from tokenloom.errors import TokenloomError, printable
from tokenloom.kinds.token_checks import UNKNOWN, missing_key_message
from tokenloom.preparing.job import Job
from tokenloom.read.inputs import named_type
from tokenloom.recipe import Source
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import BY_FIELD

_MAX_NAMES_SHOWN = 5


def _unknown_tokens(files: StoreFiles, tables: Tables) -> tuple[int, int]:
    """The number of unknown tokens in the store and its tables, and of all their tokens."""
    unknown, tokens = tables.unknown_tokens()
    return unknown + files.manifest.counts.get(UNKNOWN, 0), tokens + sum(
        shard.tokens for shard in files.manifest.shards
    )


def ask_about_losses(name: str, source: Source, files: StoreFiles, tables: Tables) -> None:
    """Raises if a large loss needs a key that the source does not set. A ready-made `store` is exempt."""
    unknown, tokens = _unknown_tokens(files, tables)
    if source.store is None and (
        message := missing_key_message(source, files.manifest.counts | {UNKNOWN: unknown}, tokens)
    ):
        raise TokenloomError(f'Source "{name}": {message}')


def list_warnings(source: Source, files: StoreFiles, tables: Tables) -> Iterator[str]:
    """Yields warnings about what preparing left out or changed. Cache hits warn too: another job may have prepared."""
    counts = files.manifest.counts
    splits = files.manifest.splits
    if lost := counts.get("skipped", 0) + counts.get("dropped", 0):
        ((file, line, why),) = itertools.islice(files.left_out(), 1)
        yield (
            f"{lost:,} of {counts['records']:,} records were left out. The first is {file}:{line}: "
            f"{why.rstrip('.')}. `tokenloom prepare --left-out` lists them all."
        )
    if changed := counts.get("changed"):
        ((file, line, why),) = itertools.islice(files.left_out("changed"), 1)
        yield f"{changed:,} of {counts['records']:,} records are not kept whole. The first is {file}:{line}: {why}."
    if mended := counts.get("mended"):
        yield f"{mended:,} of {counts['records']:,} records hold half of a surrogate pair, which is read as U+FFFD."
    if source.tokens and source.tokens.separator is not None and counts["records"] == len(files.manifest.files):
        yield f"separator: {source.tokens.separator} divides none of its files, so each is one document. Check the id."
    if source.sample and (documents := splits["train"].documents) < source.sample:
        yield f"sample: {source.sample:,} is more than the {documents:,} documents of train, so it takes them all."
    unknown, tokens = _unknown_tokens(files, tables)
    if unknown and source.unknown_tokens is None:
        yield f"{unknown:,} of {tokens:,} tokens are the unknown token, in place of text that the tokenizer lacks."
    if BY_FIELD in counts and "train" not in splits:
        yield "each record's split field holds it out, so none is trained. To ignore that, set fields: {split: null}."
    yield from tables.warnings()


def _named_notes(job: Job) -> str:
    names = [name.rpartition("/")[2] for name in job.notes]
    return printable(
        ", ".join(names[:_MAX_NAMES_SHOWN])
        + (f" and {len(names) - _MAX_NAMES_SHOWN:,} more" if len(names) > _MAX_NAMES_SHOWN else "")
    )


def with_notes(files: StoreFiles, job: Job) -> StoreFiles:
    """Adds the skipped note files, such as READMEs, to the manifest in memory. They are not stored or keyed."""
    manifest = files.manifest
    counts = manifest.counts | {"files_taken_for_notes": len(job.notes)}
    notes = [*manifest.notes, f"These files are taken for notes, and are not read: {_named_notes(job)}."]
    return replace(files, manifest=msgspec.structs.replace(manifest, counts=counts, notes=notes))


def about_notes(job: Job) -> str | None:
    """A warning if text files were skipped as notes in a source of plain text, where they may well be data."""
    is_text = any(named_type(name)[0] == "text" for name in job.notes)
    if is_text and (job.source.format or named_type(job.all_inputs[0].name)[0]) == "text":
        return (
            f"left out what is taken for notes: {_named_notes(job)}. To read such a file, name it in a list of files."
        )
    return None
