"""An open run: one split of a recipe's sources, laid out in rows and joined in one order."""

import functools
from typing import Any

from tokenloom.batch.blanking import Blanking
from tokenloom.compiled import load_early_kernels
from tokenloom.errors import TokenloomError, printable
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import PLAIN, kind_named
from tokenloom.order import state as states
from tokenloom.order.history import History
from tokenloom.order.past import Facts
from tokenloom.order.run import Run
from tokenloom.order.streams import Streams
from tokenloom.order.timetable import Length, distinct, lengths_of
from tokenloom.recipe import Recipe
from tokenloom.sources.blanks import blanks_of
from tokenloom.sources.edited_order import edited_order, strangers
from tokenloom.sources.groups import for_groups, in_groups
from tokenloom.sources.lay_out import RowMaker
from tokenloom.sources.only import Only
from tokenloom.sources.open_source import OpenSource
from tokenloom.sources.run_checks import (
    check_joins,
    check_length,
    check_room,
    check_split,
    common_kind,
    for_order,
    require_known_sizes,
)
from tokenloom.sources.stores import SourceStores, run_here
from tokenloom.sources.weigh import warn_of_mixed_weighing
from tokenloom.splits import train_first
from tokenloom.store.files import StoreFiles
from tokenloom.store.vocabulary import shared_vocabulary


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
        require_known_sizes(recipe)
        self.split = split
        self.training = split == "train"
        self.augment = augment
        self.only = only
        # 1. Open the stores, and prepare those that are missing.
        self.stores = SourceStores(recipe, functools.partial(run_here, meanwhile=load_early_kernels))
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
        check_split(recipe, split, offered, self.files)
        kinds = {name: self.kind_of(name) for name in offered}
        self.kind = common_kind(kinds)
        self.recipe = for_order(recipe, self.kind)
        seq_len = self.recipe.seq_len or 0
        lengths = distinct(lengths_of(self.recipe)) if self.training else [Length(seq_len, seq_len)]
        if self.vocabulary is not None and self.vocabulary.has_tokenizer:
            self.check_synthetic_ids(self.vocabulary.size, f"the tokenizer ({self.vocabulary.name})")
        # 3. Lay each out, and join them.
        served = [name for name in offered if split in offered[name]]
        if only is not None:
            served = only.choose(split, offered, self.opened)
        maker = RowMaker(
            recipe=self.recipe,
            split=split,
            augment=augment,
            opened=self.opened,
            files=self.files,
            kinds=kinds,
            vocabulary=self.vocabulary,
            cache=self.cache,
            lengths=lengths,
        )
        self.sources = [maker.lay_out(name) for name in served]
        warn_of_mixed_weighing(self.sources)
        self.facts = {source.name: source.facts for source in self.sources}
        phases = self.recipe.phases if self.training else ()
        self.blanks = blanks_of(self.stores.recipe, phases, self.ungrouped, self.opened)
        self.blanking = Blanking(self.sources, self.blanks) if self.blanks else None
        self.facts |= {name: self.facts[name] | own.facts for name, own in self.blanks.items()}
        self._layouts = {source.name: source.layout for source in self.sources}
        totals = functools.partial(maker.cached_totals, self.sources)
        self._streams = Streams(self.recipe, self._layouts, lengths, self.training, totals)
        self.history = history or History()
        self.order = self.order_with(self.history)
        if history is None and self.order.refusal is not None:
            raise TokenloomError(self.order.refusal)
        if only is not None and only.steps is not None:
            self.order.steps = min(self.order.steps, only.steps)
            self.order.end = min(self.order.end, only.steps)
        check_length(self.recipe, self.order)
        check_joins(self.stores.recipe, self.order)
        check_room(self.recipe, self.sources, self.cache.download_bytes)

    @property
    def skipped(self) -> frozenset[int]:
        """The steps that loops leave out."""
        return self.order.skipped

    @property
    def ungrouped_files(self) -> dict[str, StoreFiles]:
        """The files of each of `ungrouped`."""
        return {name: one.folder for name, one in self.ungrouped.items()}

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
