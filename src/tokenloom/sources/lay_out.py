"""Lays one split of each open source out in rows, and reports what that cuts or leaves out."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokenloom.batch.run_source import RunSource, Tables
from tokenloom.cache.cache import Cache
from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.kinds.detect import misfit
from tokenloom.kinds.kind import Kind
from tokenloom.order.layout import Build, Cached, CachedArray, Layout, LayoutContext, TooLong
from tokenloom.order.lengths import for_lengths
from tokenloom.order.shuffles import SHUFFLES
from tokenloom.order.stream import Stream
from tokenloom.order.timetable import Length
from tokenloom.recipe import Recipe
from tokenloom.recipe.row_keys import RepeatBy
from tokenloom.select.opened import scope_of
from tokenloom.select.repeat import repeated_layers
from tokenloom.sources.open_source import OpenSource
from tokenloom.sources.overflow import ask_about_overflow, require_answer_ends
from tokenloom.sources.weigh import check_weigh
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.repeated_index import RepeatedIndex
from tokenloom.store.synthetic import Synthetic
from tokenloom.store.vocabulary import Vocabulary

# Below this many tokens an index is built faster than it is written.
_WORTH_KEEPING = 1 << 22


@dataclass(frozen=True, kw_only=True)
class RowMaker:
    """What laying out the sources of a run needs. The fields are those of `OpenRun`."""

    recipe: Recipe
    split: str
    augment: bool
    opened: dict[str, OpenSource]
    files: dict[str, StoreFiles]
    kinds: dict[str, Kind]
    vocabulary: Vocabulary | None
    cache: Cache
    lengths: list[Length]

    @property
    def training(self) -> bool:
        return self.split == "train"

    def lay_out(self, name: str) -> RunSource:
        source = self.recipe.sources[name]
        kind = self.kinds[name]
        files = self.files.get(name)
        index: DocumentIndex | Synthetic
        if (synthetic := source.synthetic_keys) is None:
            index = self._index(name)
            fingerprint = index.info.fingerprint
            bos_id = self.files[name].manifest.bos_id
        else:
            index = Synthetic(synthetic.splits[self.split], synthetic.id)
            fingerprint = index.fingerprint
            bos_id = synthetic.id
        try:
            if problem := misfit(source, kind):
                raise TokenloomError(problem)
            check_weigh(source, kind)
            options = kind.layout_options(source, self.training, self.augment, self.vocabulary)
            if source.overflow == "turns":
                require_answer_ends(kind, index)
        except TokenloomError as error:
            raise TokenloomError(f'Source "{name}": {error}') from None

        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            if index.tokens < _WORTH_KEEPING or files is None:
                return build(lambda size: np.empty(size, np.int64))
            return self.cache.index(self._owner(name, fingerprint), [fingerprint, what], build)

        def laid_out(seq_len: int) -> Layout:
            setting = LayoutContext(
                name=name,
                documents=index,
                seq_len=seq_len,
                seed=self.recipe.seed if self.training else 0,
                shuffle=self.recipe.shuffle,
                varies=self.training and SHUFFLES[self.recipe.shuffle].varies,
                cached=cached,
                align=self.recipe.align,
            )
            try:
                layout = options.make_layout(setting, bos_id)
            except TooLong as error:
                document, tokens = error.args
                place = "{}:{}".format(*index.origins(np.array([document]))[0]) if files else f'Source "{name}"'
                raise TokenloomError(
                    f"{place}: a document of {tokens:,} tokens does not fit in a row (seq_len: {seq_len}). "
                    "Raise seq_len, or set overflow to split, truncate or drop."
                ) from None
            if files and source.overflow is None and layout.losses.get("documents_dropped"):
                # A small held-out split is judged with the rest, so that one long document in it asks nothing.
                judged = ["train"] if self.training else list(files.manifest.splits)
                ask_about_overflow(kind, files, judged, setting)
            self._report_losses(name, layout, index.count, options.overflow)
            return layout

        layout = for_lengths(self.lengths, laid_out, options.layout == "concat")
        return RunSource(
            name=name,
            files=files,
            index=index,
            fingerprint=fingerprint,
            options=options,
            layout=layout,
            tables=self.opened[name].tables if files else Tables(),
            weighs_documents=source.weigh == "documents",
        )

    def _index(self, name: str) -> DocumentIndex:
        """The index of a source's documents, each as often as `repeat` says."""
        repeat = self.recipe.sources[name].repeat
        if not self.training or repeat in (None, 1):
            return DocumentIndex(self.files[name], self.split)
        layers = repeated_layers(scope_of(name, self.recipe, self.files), self.cache)
        # One group need not have every value.
        listed = repeat.times if isinstance(repeat, RepeatBy) and self.opened[name].group_of is None else None
        for value, is_unused in zip(listed or (), layers["unused"][:], strict=False):
            if is_unused:
                message = f'Source "{name}": repeat lists "{value}", and no training document has that value.'
                warnings.warn(printable(message), TokenloomWarning, stacklevel=6)
        return RepeatedIndex(self.files[name], self.split, layers)

    def _owner(self, name: str, fingerprint: str) -> str:
        """The fingerprint by which the cache ties an index to its store, which is that of the split as it is stored."""
        files = self.files.get(name)
        return fingerprint if files is None else files.whole.manifest.splits[self.split].fingerprint

    def _report_losses(self, name: str, layout: Layout, documents: int, overflow: str) -> None:
        losses = layout.losses
        found = []
        dropped = losses.get("documents_dropped", 0)
        cut = losses.get("documents_truncated", 0)
        if dropped or cut:
            fate = "dropped" if dropped else "truncated"
            if overflow == "turns":
                fate = f"cut after an answer ({cut:,}) or, where no whole answer fits, dropped ({dropped:,})"
            found.append(
                f"{dropped + cut:,} of {documents:,} documents are longer than seq_len ({layout.setting.seq_len}) "
                f"and are {fate}, which leaves out {losses['tokens_lost']:,} tokens. Raise seq_len or change overflow"
            )
        if count := losses.get("pieces_without_targets", 0) + losses.get("rows_without_targets", 0):
            found.append(f"{count:,} rows or parts of documents have no target and are left out")
        start = f'Source "{name}" ({self.split})'
        if not layout.rows:
            raise TokenloomError(f"{start} gives no rows: {'; '.join(found) or 'no document has two tokens'}.")
        if found:
            warnings.warn(printable(f"{start}: {'; '.join(found)}."), TokenloomWarning, stacklevel=8)

    def cached_totals(self, sources: list[RunSource], stream: Stream) -> Cached:
        """Where a stream keeps the running totals of its targets."""
        own = [sources[number] for number in stream.sources.tolist()]
        recipe = self.recipe

        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            order = [stream.seq_len, recipe.seed, recipe.shuffle, stream.name]
            order += [stream.parts] if stream.parts > 1 else []
            facts = [[source.name, source.facts] for source in own]
            return self.cache.index(self._owner(own[0].name, own[0].fingerprint), [order, facts, what], build)

        return cached
