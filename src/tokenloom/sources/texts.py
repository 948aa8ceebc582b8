"""`tl.texts`: the training texts of a recipe, to train a tokenizer on."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, slices
from tokenloom.batch.run_source import Tables
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.kinds.table import kind_named
from tokenloom.preparing.outline import OutlineJob, without_tokens
from tokenloom.preparing.parts import Part
from tokenloom.recipe import Recipe, RecipeLike, load_recipe
from tokenloom.recipe.decontaminate_keys import DecontaminateAllKeys
from tokenloom.select.opened import narrow, parts_of
from tokenloom.select.table import SELECTIONS
from tokenloom.sources.stores import SourceStores
from tokenloom.sources.user_functions import keeping_keys, with_user_functions
from tokenloom.sources.warnings import list_warnings
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.shard import GROUP
from tokenloom.store.split import edges_of
from tokenloom.store.vocabulary import Vocabulary
from tokenloom.tokenizer import Tokenizer, load

_DECODED_AT_ONCE = 1 << 20


def texts(recipe: RecipeLike, **overrides: Any) -> Iterator[str]:
    """Yields the texts that the recipe trains on, source by source, and never one that is held out.

    The recipe needs no tokenizer, and may name one that is yet to be made. Sources that are tokenized already are
    decoded with theirs. Shares and `repeat` play no part.
    """
    return _texts(load_recipe(recipe, **overrides))


def _texts(recipe: Recipe) -> Iterator[str]:
    # 1. Open an outline of each source of texts, and the store of each of the others.
    stores = SourceStores(recipe)
    sources = dict(recipe.sources)
    outlines: dict[str, OutlineJob] = {}
    opened: dict[str, StoreFiles] = {}
    decoders: dict[str, Tokenizer] = {}
    for name in stores.stored():
        if job := _outline_job(stores, name):
            outlines[name] = job
            sources[name] = job.source
            opened[name] = stores.open_job(job).folder.whole
            for message in list_warnings(job.source, opened[name], Tables()):
                _warn(name, message)
        else:
            opened[name] = stores.open(name).folder.whole
            if tokenizer := _decoder(stores, name, opened[name]):
                decoders[name] = tokenizer
    # 2. Apply `select` and `dedupe`, and remove the copies of what any source holds out.
    sources = {name: source.model_copy(update={"held_out_copies": "remove"}) for name, source in sources.items()}
    opened, _ = narrow(recipe.model_copy(update={"sources": sources}), opened, stores.cache)
    names = [name for name in opened if "train" in opened[name].manifest.splits and name in outlines | decoders]
    if not names:
        raise TokenloomError("No source of this recipe has training texts. Give it files or records of text.")
    # 3. Stored hashes cannot tell that some ids spell a text, so decoded texts are compared as they come.
    cut = [opened[name] for name, job in outlines.items() if job.held_out_end]
    held_out = _held_out_hashes(opened, decoders, cut)
    for name in names:
        if name in outlines:
            with keeping_keys(outlines[name].source):
                yield from _except(outlines[name].texts(opened[name], "train"), held_out)
        else:
            yield from _except(_decoded(opened[name], "train", decoders[name]), held_out)


def _outline_job(stores: SourceStores, name: str) -> OutlineJob | None:
    """None for a source that is tokenized already."""
    recipe = stores.recipe
    source = recipe.sources[name]
    if source.files is None and source.records is None:
        return None
    recipe = recipe.model_copy(update={"sources": recipe.sources | {name: without_tokens(source)}})
    # One source may be compared with the words of any other.
    keeps_words = any(one.reads_words(own) for one in SELECTIONS.values() for own in recipe.sources.values())
    keeps_words |= bool(DecontaminateAllKeys.read(recipe).decontaminate)
    job = OutlineJob.of_source(name, with_user_functions(recipe, name, stores.cache), stores.cache, keeps_words)
    with keeping_keys(job.source):
        if not job.has_texts:
            return None
        if job.source.holdout_keys.fraction and not job.path.is_published():
            stores.build_part(job, Part(0, 1))
            return job.with_its_end_held_out()
    return job


def _decoder(stores: SourceStores, name: str, files: StoreFiles) -> Tokenizer | None:
    """The store's own tokenizer, or else the recipe's. None, with a warning, if its texts cannot be had."""
    if not kind_named(files.manifest.kind).all_tokens_in_shards:
        _warn(name, f"a store of {files.manifest.kind} gives no texts, so it is left out. Give its files instead.")
        return None
    vocabulary = Vocabulary.of_store(name, files)
    if vocabulary.has_tokenizer and (own := vocabulary.load()).decodes:
        return own
    # A store keeps no code, so a user's tokenizer decodes only where the recipe names it.
    definition = stores.definition
    fits = definition is not None and (not vocabulary.has_tokenizer or definition.fingerprint == vocabulary.fingerprint)
    if definition is not None and fits and load(definition).decodes:
        return load(definition)
    _warn(name, "has ids and no tokenizer to decode them, so it is left out. Name the one that wrote them.")
    return None


def _decoded(files: StoreFiles, split: str, tokenizer: Tokenizer) -> Iterator[str]:
    """The texts between the control tokens of each document. A very long document comes in parts."""
    is_text = np.ones(tokenizer.vocab_size, bool)
    is_text[[number for number in tokenizer.control_tokens.values() if number != tokenizer.unk_id]] = False
    index = DocumentIndex(files, split)
    for documents in slices(index.count, 4096):
        starts, lengths = index.spans(documents)
        shards, offsets, _ = index.place(starts)
        for shard, start, end in zip(shards.tolist(), offsets.tolist(), (offsets + lengths).tolist(), strict=True):
            while start < end:
                ids = index.read(shard, start, min(end, start + _DECODED_AT_ONCE), np.int64)
                if ids.max() >= tokenizer.vocab_size:
                    raise TokenloomError(f"{files.path}: has the id {ids.max():,}, which the tokenizer lacks.")
                if start + len(ids) < end:
                    ids = ids[: _last_cut(ids, tokenizer)]
                start += len(ids)
                for first, stop in edges_of(is_text[ids]).reshape(-1, 2).tolist():
                    yield tokenizer.decode(ids[first:stop])


def _last_cut(ids: Array, tokenizer: Tokenizer) -> int:
    """A place near the end that is not inside a character."""
    places = range(len(ids), max(0, len(ids) - 8), -1)
    whole = (at for at in places if not tokenizer.decode(ids[max(0, at - 8) : at]).endswith("\ufffd"))
    return next(whole, len(ids))


def _hash(text: str) -> int:
    """What a store of plain text has as this text's group."""
    return xxhash.xxh3_128_intdigest(text.encode()) >> 64


def _held_out_hashes(opened: dict[str, StoreFiles], decoders: dict[str, Tokenizer], cut: list[StoreFiles]) -> Array:
    """Sorted hashes of the texts whose end is `cut` off, and of all held-out texts if any source is decoded."""
    found = [np.zeros(0, np.uint64)]
    found += (part.hashes[:, GROUP] for files in cut for part in parts_of(files.whole, "train"))
    for name, files in opened.items() if decoders else ():
        for split in files.whole.manifest.splits.keys() - {"train"}:
            found += (part.hashes[:, GROUP] for part in parts_of(files.whole, split))
            if name in decoders:
                found.append(np.fromiter(map(_hash, _decoded(files.whole, split, decoders[name])), np.uint64))
    return np.unique(np.concatenate(found))


def _except(found: Iterator[str], hashes: Array) -> Iterator[str]:
    def is_among(text: str) -> bool:
        value = np.uint64(_hash(text))
        return bool(hashes[min(int(hashes.searchsorted(value)), len(hashes) - 1)] == value)

    return itertools.filterfalse(is_among, found) if len(hashes) else found


def _warn(source: str, message: str) -> None:
    warnings.warn(printable(f'Source "{source}": {message}'), TokenloomWarning, stacklevel=3)
