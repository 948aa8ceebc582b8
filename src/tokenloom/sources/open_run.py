"""An open run: one split of a recipe's sources, laid out in rows and joined in one order."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.batch.blanking import Blanking
from tokenloom.batch.run_source import RunSource, Tables
from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.kinds.detect import misfit
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS, PLAIN, kind_named
from tokenloom.order import state as states
from tokenloom.order.history import History
from tokenloom.order.layout import Build, Cached, CachedArray, Layout, LayoutContext, TooLong
from tokenloom.order.lengths import for_lengths
from tokenloom.order.past import Facts
from tokenloom.order.run import Run
from tokenloom.order.shuffles import SHUFFLES
from tokenloom.order.stream import Stream
from tokenloom.order.streams import Streams
from tokenloom.order.timetable import Length, distinct, in_steps, lengths_of
from tokenloom.recipe import Recipe
from tokenloom.recipe.key_groups import key_names
from tokenloom.recipe.row_keys import RepeatBy
from tokenloom.select.opened import scope_of
from tokenloom.select.repeat import repeated_layers
from tokenloom.sources.blanks import blanks_of
from tokenloom.sources.edited_order import edited_order, strangers
from tokenloom.sources.groups import for_groups, in_groups
from tokenloom.sources.only import Only
from tokenloom.sources.open_source import OpenSource
from tokenloom.sources.overflow import ask_about_overflow, require_answer_ends
from tokenloom.sources.stores import SourceStores
from tokenloom.sources.weigh import check_weigh, warn_of_mixed_weighing
from tokenloom.splits import train_first
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.manifest import BY_FIELD
from tokenloom.store.repeated_index import RepeatedIndex
from tokenloom.store.synthetic import Synthetic
from tokenloom.store.vocabulary import shared_vocabulary

# Below this many tokens an index is built faster than it is written.
_WORTH_KEEPING = 1 << 22


class OpenRun:
    """The view of a run that the loader, the adapters and `inspect` share. It holds no place in the run.

    recipe       as the order sees it
    stores       the cache, and the jobs that prepare each source
    ungrouped    each source of the user's recipe that has a store, with all its splits
    opened       the same, with groups in the place of sources that have `group_by`
    files        the files of each of those
    names        all sources and groups, whatever the split and `only`
    sources      those that have this split and that `only` allows, in the order's numbering
    order        which rows make up each step
    kind         a kind of its sources. All have the same batches
    vocabulary   the tokenizer that they share, if there is one
    """

    def __init__(
        self,
        recipe: Recipe,
        split: str,
        build: bool,
        augment: bool,
        like: "OpenRun | None" = None,
        only: Only | None = None,
        history: History | None = None,
    ) -> None:
        """`like` lends its open stores to a recipe that differs from its own only in keys that act on rows.

        With a `history`, a phase may name a source that is gone, since a state may yet be loaded that knows it.
        """
        _require_known_sizes(recipe)
        self.split = split
        self.training = split == "train"
        self.augment = augment
        self.only = only
        # 1. Open the stores, and prepare those that are missing.
        self.stores = SourceStores(recipe)
        self.cache = self.stores.cache
        if like is None:
            self.ungrouped: dict[str, OpenSource] = self.stores.open_all(build)
        else:
            self.stores.definition = like.stores.definition
            self.ungrouped = self.stores.narrow(like.ungrouped, quiet=True)
        recipe, self.opened = in_groups(recipe, self.ungrouped, self.cache)
        self.files = {name: found.folder for name, found in self.opened.items()}
        self.vocabulary = shared_vocabulary(self.stores.definition, self.files)
        # 2. Check that they fit together.
        offered = {
            name: list(one.synthetic_keys.splits if one.synthetic_keys else ()) for name, one in recipe.ordered()
        }
        offered |= {name: list(files.manifest.splits) for name, files in self.files.items()}
        self.names = list(offered)
        self.splits = train_first(split for splits in offered.values() for split in splits)
        self._check_split(recipe, offered)
        self.kind = _common_kind({name: self.kind_of(name) for name in offered})
        self.recipe = _for_order(recipe, self.kind)
        seq_len = self.recipe.seq_len or 0
        self._lengths = distinct(lengths_of(self.recipe)) if self.training else [Length(seq_len, seq_len)]
        if self.vocabulary is not None and self.vocabulary.has_tokenizer:
            self.check_synthetic_ids(self.vocabulary.size, f"the tokenizer ({self.vocabulary.name})")
        # 3. Lay each out, and join them.
        served = [name for name in offered if split in offered[name]]
        if only is not None:
            served = only.choose(split, offered, self.opened)
        self.sources = [self._lay_out(name) for name in served]
        warn_of_mixed_weighing(self.sources)
        self.facts = {source.name: source.facts for source in self.sources}
        phases = self.recipe.phases if self.training else ()
        self.blanks = blanks_of(self.stores.recipe, phases, self.ungrouped, self.opened)
        self.blanking = Blanking(self.sources, self.blanks) if self.blanks else None
        self.facts |= {name: self.facts[name] | own.facts for name, own in self.blanks.items()}
        self._layouts = {source.name: source.layout for source in self.sources}
        self._streams = Streams(self.recipe, self._layouts, self._lengths, self.training, self._cached_totals)
        self.history = history or History()
        self.order = self.order_with(self.history)
        if history is None and self.order.refusal is not None:
            raise TokenloomError(self.order.refusal)
        if only is not None and only.steps is not None:
            self.order.steps = min(self.order.steps, only.steps)
            self.order.end = min(self.order.end, only.steps)
        self._check_length()
        self._check_joins()
        self._check_room()

    @property
    def skipped(self) -> frozenset[int]:
        """The steps that loops leave out."""
        return self.recipe.skip_steps if self.training else frozenset()

    def state_at(self, step: int) -> dict[str, Any]:
        """The state of a loader that serves this step next."""
        return states.save(self.order, self.facts, self.split, step, self.history)

    def order_with(self, history: History) -> Run:
        """Its order, were this its history."""
        if not self.training:
            return Run(self.recipe, self._layouts, False, self._streams)
        edits = [for_groups(edit, self.opened) for edit in history.edits]
        return edited_order(self.recipe, edits, history, self._layouts, self._streams)

    def follow(self, history: History, order: Run) -> None:
        """Takes another history, and the order that `order_with` has given for it."""
        if order is not self.order:
            self.order.become(order)
        self.history = history

    def restore(self, state: object, facts: Facts) -> int:
        """Checks a state against the facts of its sources, and takes over its history. Returns its step."""

        def following(history: History) -> Run:
            return self.order if history == self.history else self.order_with(history)

        ended = strangers(self.recipe.phases, self.recipe)
        state = self.kind.upgrade_state(state, self.facts)
        step, history, order = states.restore(self.order, facts, self.split, state, following, ended)
        self.follow(history, order)
        return step

    def speaks_for_its_store(self, name: str) -> bool:
        """Groups share one store, whose counts are listed under the first of them alone."""
        whole = self.opened[name].group_of
        return whole is None or name == min(own for own, one in self.opened.items() if one.group_of == whole)

    def kind_of(self, name: str) -> Kind:
        return kind_named(self.files[name].manifest.kind) if name in self.files else PLAIN

    def check_synthetic_ids(self, vocab_size: int | None, owner: str) -> None:
        """Raises if the id of a synthetic source lies outside the vocabulary of `owner`, a tokenizer or a model."""
        for name, source in self.recipe.ordered():
            if (keys := source.synthetic_keys) is not None and vocab_size is not None and keys.id >= vocab_size:
                raise TokenloomError(
                    printable(
                        f'Source "{name}": synthetic has id {keys.id:,}, and the ids of {owner} end at '
                        f"{vocab_size - 1:,}. Choose one from 0 to that."
                    )
                )

    def _check_split(self, recipe: Recipe, offered: dict[str, list[str]]) -> None:
        if self.split not in self.splits:
            hint = nearest(self.split, self.splits)
            if self.training and any(BY_FIELD in files.manifest.counts for files in self.files.values()):
                hint = "The split field of each record holds it out. To ignore that, set fields: {split: null}."
            elif any(self.split in files.whole.manifest.splits for files in self.files.values()):
                hint = "select leaves none of its documents. Loosen it, or hold out more."
            elif self.split == "validation" and not self.files:
                hint = "Write synthetic: {tokens: N, validation: M}."
            elif self.split == "validation":
                hint = "Set holdout on a source, or give it validation files."
            raise TokenloomError(f'No source has a "{self.split}" split. {hint}')
        for name, splits in offered.items():
            if self.training and self.split not in splits and recipe.sources[name].share is not None:
                raise TokenloomError(f'Source "{name}" has a share, but no train split (found: {", ".join(splits)}).')

    def _lay_out(self, name: str) -> RunSource:
        source = self.recipe.sources[name]
        kind = self.kind_of(name)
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

        layout = for_lengths(self._lengths, laid_out, options.layout == "concat")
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
        """Of a source's documents, each as often as `repeat` says."""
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
            warnings.warn(printable(f"{start}: {'; '.join(found)}."), TokenloomWarning, stacklevel=6)

    def _cached_totals(self, stream: Stream) -> Cached:
        """Where a stream keeps the running totals of its targets."""
        sources = [self.sources[number] for number in stream.sources.tolist()]
        recipe = self.recipe

        def cached(what: object, build: Build) -> Mapping[str, CachedArray]:
            order = [stream.seq_len, recipe.seed, recipe.shuffle, stream.name]
            order += [stream.parts] if stream.parts > 1 else []
            facts = [[source.name, source.facts] for source in sources]
            return self.cache.index(self._owner(sources[0].name, sources[0].fingerprint), [order, facts, what], build)

        return cached

    def _check_room(self) -> None:
        size = sum(source.index.tokens * source.index.itemsize for source in self.sources if source.fetches_blocks)
        if not SHUFFLES[self.recipe.shuffle].is_local and size > self.cache.download_bytes:
            message = (
                f"The remote sources have {size / 1e6:,.0f} MB of tokens, more than download_bytes, so shuffling all "
                "of them fetches the same blocks again and again. Set shuffle: blocks, or lanes on several machines."
            )
            warnings.warn(message, TokenloomWarning, stacklevel=4)

    def _check_joins(self) -> None:
        """Only warns, since a trial may cut a run short."""
        for name, source in self.stores.recipe.ordered() if self.training else ():
            if source.from_step and source.from_step >= self.order.steps:
                message = (
                    f'Source "{name}" has from_step: {source.from_step}, and the run ends after {self.order.steps:,} '
                    "steps, so it is never served. Lower from_step, or lengthen the run."
                )
                warnings.warn(printable(message), TokenloomWarning, stacklevel=4)

    def _check_length(self) -> None:
        order = self.order
        if not (self.training and self.recipe.drop_last and order.by_epochs):
            return
        if not order.steps:
            raise TokenloomError(
                f"An epoch has {order.stretches[0].stop} rows, fewer than batch_size ({self.recipe.batch_size}), and "
                "drop_last leaves no step. Lower batch_size, or turn drop_last off."
            )
        rows = sum(stretch.stop - stretch.start for stretch in order.stretches)
        if dropped := rows - order.steps * order.stretches[0].batch_size:
            message = f"drop_last leaves out {dropped:,} of the run's {rows:,} rows."
            warnings.warn(message, TokenloomWarning, stacklevel=4)


def _common_kind(kinds: dict[str, Kind]) -> Kind:
    """The first of the sources' kinds. Raises unless all have the same batches."""
    (one, first), *others = kinds.items()
    for other, kind in others:
        if kind.batches != first.batches:
            hint = first.as_sequences or kind.as_sequences
            raise TokenloomError(
                f'Source "{one}" is {first.name} and "{other}" is {kind.name}, which cannot share a batch. '
                f"Give each its own recipe. {hint or ''}".rstrip()
            )
    return first


def _require(recipe: Recipe, key: str) -> None:
    if getattr(recipe, key) is None:
        remedy = f"Set it, or give a command --{key.replace('_', '-')}."
        raise TokenloomError(f"{recipe.file or 'recipe'}: batches need {key}. {remedy}")


def _require_known_sizes(recipe: Recipe) -> None:
    """Asks for a missing size before any work is done, where the kinds are known already."""
    _require(recipe, "batch_size")
    if all(one.synthetic or (one.kind and KINDS[one.kind].needs_seq_len) for one in recipe.sources.values()):
        _require(recipe, "seq_len")


def _for_order(recipe: Recipe, kind: Kind) -> Recipe:
    """Refuses keys of the run that belong to other kinds, and lets this one adjust the rest."""
    try:
        for key in sorted(recipe.given().keys() - key_names(kind.key_groups, "run")):
            for other in KINDS.values():
                if key in key_names(other.key_groups, "run"):
                    raise TokenloomError(f'"{key}" needs sources of kind: {other.name}. Remove it.')
        lengths = [recipe.total_tokens, recipe.max_seq_len]
        lengths += [value for phase in recipe.phases for value in (phase.seq_len, phase.from_tokens)]
        if not kind.needs_seq_len and any(lengths):
            raise TokenloomError(
                f"rows of kind: {kind.name} have no one length, so total_tokens, from_tokens, max_seq_len and a "
                "phase's seq_len have no meaning. Count steps."
            )
        adjusted = kind.for_order(recipe)
    except TokenloomError as error:
        raise TokenloomError(f"{recipe.file or 'recipe'}: {error}") from None
    if kind.needs_seq_len:
        _require(recipe, "seq_len")
    return in_steps(adjusted)
