"""Gives each source of one split its layout, and joins them into a run."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.hashing import digest
from tokenloom.kinds.choices.tables.source import ChoiceTables
from tokenloom.order.layout import Build, Cached, CachedArray, Layout, Setting, TooLong
from tokenloom.order.layouts import Options, make_layout
from tokenloom.order.run import Run
from tokenloom.order.stream import Stream
from tokenloom.recipe import Recipe
from tokenloom.sources.overflow import ask_about_overflow
from tokenloom.sources.stores import OpenSource, SourceStores
from tokenloom.splits import train_first
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import BY_FIELD
from tokenloom.store.store import Store
from tokenloom.store.synthetic import TOKEN, Synthetic
from tokenloom.store.vocabulary import shared_vocabulary

# Below this many tokens an index is built faster than it is written.
_WORTH_KEEPING = 1 << 22


@dataclass(frozen=True)
class RunSource:
    """One source as a run sees it. A synthetic one has no store."""

    name: str
    store: Store | None
    lookup: DocumentIndex | Synthetic
    fingerprint: str
    options: Options
    layout: Layout
    tables: ChoiceTables | None

    @property
    def remote(self) -> bool:
        return self.store is not None and self.store._files.fetches_blocks

    @property
    def facts(self) -> dict[str, Any]:
        """All about it that decides its rows. Saved states hold these, so they may never change."""
        if self.tables is not None:
            return {"data": self.fingerprint[:16], "choice_dropout": self.options.dropout} | self.tables.facts
        crop = self.options.crop
        found = {"data": self.fingerprint[:16], "layout": self.options.layout, "isolate": self.options.isolate}
        return found | {"overflow": self.options.overflow, "crop": crop and [crop.probability, crop.min_remaining]}


class OpenRun:
    def __init__(self, recipe: Recipe, split: str, build: bool, augment: bool, like: "OpenRun | None" = None) -> None:
        """`like` lends its open stores to a recipe that differs from its own only in keys that act on rows."""
        # Before any work, where the kinds are known already.
        _require(recipe, "batch_size")
        if all(source.synthetic or source.kind not in (None, "choices") for source in recipe.sources.values()):
            _require(recipe, "seq_len")
        self.recipe, self.split, self.training = recipe, split, split == "train"
        self._sources, self._augment = SourceStores(recipe), augment
        self.cache = self._sources.cache
        if like is not None:
            self._sources.definition = like._sources.definition
        opened = self._sources.open_all(build) if like is None else self._sources.narrow(like.opened, quiet=True)
        self.opened: dict[str, OpenSource] = opened
        self.folders = {name: found.folder for name, found in opened.items()}
        self._tables = {name: found.tables for name, found in opened.items()}
        self.vocabulary = shared_vocabulary(self._sources.definition, self.folders)
        offered = {name: ["train"] for name, _ in recipe.ordered()}
        offered |= {name: list(folder.manifest.splits) for name, folder in self.folders.items()}
        self.splits = train_first(split for splits in offered.values() for split in splits)
        if split not in self.splits:
            hint = "Set holdout on a source, or give it validation files." * (split == "validation")
            if any(BY_FIELD in folder.manifest.counts for folder in self.folders.values()) and self.training:
                hint = "The split field of each record holds it out. To ignore that, set fields: {split: null}."
            raise TokenloomError(f'No source has a "{split}" split. {hint or nearest(split, self.splits)}')
        for name, splits in offered.items():
            if self.training and split not in splits and recipe.sources[name].share is not None:
                raise TokenloomError(f'Source "{name}" has a share, but no train split (found: {", ".join(splits)}).')
        kinds = {name: self.folders[name].manifest.kind if name in self.folders else "text" for name in offered}
        self.kind = _common_kind(kinds)
        self.recipe = recipe = _for_kind(recipe, self.kind)
        self.all = [self._member(name, self.folders.get(name)) for name in offered if split in offered[name]]
        self.facts = {member.name: member.facts for member in self.all}
        self.run = Run(recipe, {member.name: member.layout for member in self.all}, self.training, self._cached_totals)
        self._check_length()
        self._check_room()

    def _member(self, name: str, folder: StoreFiles | None) -> RunSource:
        source, recipe = self.recipe.sources[name], self.recipe
        store = None if folder is None else Store(folder, self.split)
        lookup = Synthetic(source.synthetic or 0) if store is None else store._index
        fingerprint = digest("synthetic", source.synthetic) if store is None else store.fingerprint
        options = Options.of(name, source, folder.manifest.kind if folder else "text", self.training, self._augment)

        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            if lookup.tokens < _WORTH_KEEPING or store is None:
                return build(lambda size: np.empty(size, np.int64))
            return self.cache.index(self._owner(name, fingerprint), [fingerprint, what], build)

        setting = Setting(
            name=name,
            documents=lookup,
            seq_len=recipe.seq_len or 0,
            seed=recipe.seed if self.training else 0,
            shuffle=recipe.shuffle,
            varies=self.training and recipe.shuffle is not False,
            cached=cached,
        )
        try:
            layout = make_layout(setting, options, folder.manifest.bos_id if folder else TOKEN)
        except TooLong as error:
            document, tokens = error.args
            place = "{}:{}".format(*store.origin(document)) if store else f'Source "{name}"'
            raise TokenloomError(
                f"{place}: a document of {tokens:,} tokens does not fit in a row (seq_len: {recipe.seq_len}). "
                "Raise seq_len, or set overflow to split, truncate or drop."
            ) from None
        if folder and source.overflow is None and layout.losses.get("documents_dropped"):
            # A small held-out split is judged with the rest, so that one long document in it asks nothing.
            judged = ["train"] if self.training else list(folder.manifest.splits)
            ask_about_overflow(name, folder, judged, setting)
        self._report(name, layout, lookup.count)
        return RunSource(name, store, lookup, fingerprint, options, layout, self._tables.get(name))

    def _owner(self, name: str, fingerprint: str) -> str:
        """The fingerprint by which the cache ties an index to its store, which is that of the split as it is stored."""
        folder = self.folders.get(name)
        return fingerprint if folder is None else folder.whole.manifest.splits[self.split].fingerprint

    def _report(self, name: str, layout: Layout, documents: int) -> None:
        losses, found = layout.losses, []
        for fate in ("dropped", "truncated"):
            if count := losses.get(f"documents_{fate}"):
                found.append(
                    f"{count:,} of {documents:,} documents are longer than seq_len ({self.recipe.seq_len}) and are "
                    f"{fate}, which leaves out {losses['tokens_lost']:,} tokens. Raise seq_len or change overflow"
                )
        if count := losses.get("pieces_without_targets", 0) + losses.get("rows_without_targets", 0):
            found.append(f"{count:,} rows or parts of documents have no target and are left out")
        start = f'Source "{name}" ({self.split})'
        if not layout.rows:
            raise TokenloomError(f"{start} gives no rows: {'; '.join(found) or 'no document has two tokens'}.")
        if found:
            warnings.warn(printable(f"{start}: {'; '.join(found)}."), TokenloomWarning, stacklevel=6)

    def _cached_totals(self, stream: Stream) -> Cached:
        members = [self.all[number] for number in stream.sources.tolist()]
        recipe = self.recipe

        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            order = [recipe.seq_len, recipe.seed, recipe.shuffle, stream.name]
            facts = [[member.name, member.facts] for member in members]
            return self.cache.index(self._owner(members[0].name, members[0].fingerprint), [order, facts, what], build)

        return cached

    def _check_room(self) -> None:
        size = sum(member.lookup.tokens * member.lookup.itemsize for member in self.all if member.remote)
        if self.recipe.shuffle is True and size > self.cache.download_bytes:
            message = (
                f"The remote sources have {size / 1e6:,.0f} MB of tokens, more than download_bytes, so shuffling all "
                "of them fetches the same blocks again and again. Set shuffle: blocks."
            )
            warnings.warn(message, TokenloomWarning, stacklevel=4)

    def _check_length(self) -> None:
        run = self.run
        if self.training and self.recipe.drop_last and run.by_epochs:
            dropped = sum(part.stop - part.start - (part.end - part.first) * part.batch_size for part in run.stretches)
            if not run.steps:
                raise TokenloomError(
                    f"An epoch has {run.stretches[0].stop} rows, fewer than batch_size ({self.recipe.batch_size}), and "
                    "drop_last leaves no step. Lower batch_size, or turn drop_last off."
                )
            if dropped:
                message = f"drop_last leaves out {dropped:,} of the run's {run.stretches[-1].stop:,} rows."
                warnings.warn(message, TokenloomWarning, stacklevel=4)


def _common_kind(kinds: dict[str, str]) -> str:
    """Text and chat make rows of tokens. Every other kind has batches of its own, and mixes by rows."""
    found = {"tokens" if kind in ("text", "chat") else kind: name for name, kind in kinds.items()}
    if len(found) > 1:
        one, other = list(found.values())[:2]
        hint = " To train on the chosen side of pairs, set kind: chat." * ("pairs" in found)
        raise TokenloomError(
            f'Source "{one}" is {kinds[one]} and "{other}" is {kinds[other]}, which cannot share a batch. '
            f"Give each its own recipe.{hint}"
        )
    return next(iter(found))


def _require(recipe: Recipe, key: str) -> None:
    if getattr(recipe, key) is None:
        remedy = f"Set it, or give a command --{key.replace('_', '-')}."
        raise TokenloomError(f"{recipe._file or 'recipe'}: batches need {key}. {remedy}")


def _for_kind(recipe: Recipe, kind: str) -> Recipe:
    """The recipe as the order sees it. To the order, a row of choices is one token wide."""
    for key in sorted(recipe.given().keys() & (("bucket",) if kind == "choices" else ("encoder", "fixed_width"))):
        needs = "means nothing to" if kind == "choices" else "needs sources of"
        raise TokenloomError(f'{recipe._file or "recipe"}: "{key}" {needs} kind: choices. Remove it.')
    if kind == "choices":
        return recipe.model_copy(update={"share_of": "rows", "seq_len": 1})
    _require(recipe, "seq_len")
    return recipe.model_copy(update={"share_of": "rows"}) if kind == "pairs" else recipe
