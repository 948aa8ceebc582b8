"""The loader: a place in a run, and the batches from there on."""

import bisect
import contextlib
import functools
import operator
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from tokenloom.batch.batch import Batch
from tokenloom.batch.builder import BatchBuilder
from tokenloom.batch.formats import FORMATS, Presentation
from tokenloom.batch.prefetch import Prefetcher
from tokenloom.batch.ranks import Ranks, among_workers
from tokenloom.batch.tensors import Tensors
from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.hashing import digest
from tokenloom.kinds.choices.tables.old_states import upgrade_state
from tokenloom.models.fit import present
from tokenloom.models.structure import Model
from tokenloom.order import state as states
from tokenloom.order.run import FOREVER
from tokenloom.recipe import Recipe, RecipeLike, load_recipe
from tokenloom.sources.open_run import OpenRun
from tokenloom.sources.prepared_ref import pinned
from tokenloom.sources.repeats import about_repeats
from tokenloom.sources.resume import as_recorded, hint_about_copies
from tokenloom.tokenizer import Tokenizer


class _NoSuchStep(TokenloomError, IndexError):
    pass


class _Endless(TokenloomError, TypeError):
    """Also a TypeError, which is what list() and progress bars take to mean that there is no length."""


@dataclass(frozen=True, kw_only=True)
class _Pickled:
    """All that a pickled loader holds."""

    recipe: Recipe
    split: str
    prepare: bool
    augment: bool
    ranks: Ranks
    presentation: Presentation
    tensors: Tensors
    facts: dict[str, Any]
    step: int


_NOT_A_DATASET = (
    "A loader serves whole batches, already divided among the ranks, and keeps its own place, so a DataLoader would "
    "lose rows or replay them. Loop over it, or use tokenloom.adapters: with_loader(Trainer) for a Trainer, "
    "BatchDataset for a DataLoader."
)


class Loader:
    """Serves the batches of a recipe. Batch N is a pure function of the recipe, the data and N.

    `recipe` is a path, a dict or a Recipe, and `overrides` replace its keys. Rank r of W takes rows r, r + W, ... of
    each step. Given a torch `model`, it picks a format that keeps that model's documents apart, takes its device and
    checks its vocabulary. `prepare=False` makes a cache miss an error, and `augment=False` turns off crops and dropout.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        *,
        split: str = "train",
        rank: int | None = None,
        world_size: int | None = None,
        model: Any = None,
        format: str | None = None,
        tensors: str | None = None,
        device: Any = None,
        prepare: bool = True,
        augment: bool = True,
        **overrides: Any,
    ) -> None:
        if format is not None and format not in FORMATS:
            raise TokenloomError(f'There is no format "{format}". {nearest(str(format), FORMATS)}')
        ranks = Ranks.find(rank, world_size)
        known = None if model is None else Model.of(model)
        if device is None and tensors != "numpy" and known is not None:
            device = known.accelerator
        handover = Tensors(tensors, device)
        self._recipe = load_recipe(recipe, **overrides)
        self._prepare, self._augment = prepare, augment
        members = OpenRun(self._recipe, split, prepare, augment)
        self._start(members, ranks, present(members, format, known, ranks.world_size == 1), handover)
        self._divided_among_workers = ranks.given and among_workers()
        for message in about_repeats(members):
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
        if uneven := sorted({stage.batch_size for stage in members.run.stages if stage.batch_size % self.world_size}):
            message = f"batch_size {uneven[0]} is no multiple of {self.world_size} ranks, so some get an empty row."
            warnings.warn(message, TokenloomWarning, stacklevel=2)

    def _start(self, members: OpenRun, ranks: Ranks, presentation: Presentation, tensors: Tensors) -> None:
        self._ranks, self.rank, self.world_size = ranks, ranks.rank, ranks.world_size
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._open: BatchBuilder | None = None
        self._adopt(members, presentation, tensors)
        self._split, self._training = members.split, members.training
        self._skipped = self._recipe.skip_steps if members.training else frozenset()
        self._step, self._finished, self._resumed = 0, False, False
        self._seeks = 0
        self._divided_among_workers = False

    def _adopt(self, members: OpenRun, presentation: Presentation, tensors: Tensors) -> None:
        """Serves these from now on."""
        self.close()
        self._open = BatchBuilder(members, self.rank, self.world_size, presentation, tensors)
        self._steps, self._end = members.run.steps, members.run.end
        vars(self).pop("fingerprint", None)

    @property
    def _maker(self) -> BatchBuilder:
        if self._open is None:
            raise TokenloomError("This loader is closed. Make a new one.")
        return self._open

    @property
    def step(self) -> int:
        """The step that `for` serves next."""
        return self._step

    @property
    def format(self) -> str:
        """The format of its batches."""
        return self._maker.presentation.format

    def __len__(self) -> int:
        """The steps of the whole run, with those in `skip_steps`."""
        if self._steps == FOREVER:
            raise _Endless("A run with steps: forever has no length.")
        return self._steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        """The batch of any step. Does not move the loader."""
        # A DataLoader without a batch_size differs from any other caller in nothing but its module.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data."):
            raise TokenloomError(_NOT_A_DATASET)
        self._ranks.check()
        step = operator.index(step)
        if -self._steps <= step < 0 and self._steps != FOREVER:
            step += self._steps
        if not 0 <= step < self._end:
            raise _NoSuchStep(f"There is no step {step:,}: {self._range()}.")
        return self._maker.deliver(self._maker.make(step))

    def __getitems__(self, steps: object) -> NoReturn:
        """A DataLoader calls this to stack items as if they were rows, and a trainer would divide them among ranks."""
        raise TokenloomError(_NOT_A_DATASET)

    def __iter__(self) -> Iterator[Batch]:
        return self._loop(self._maker)

    def _loop(self, maker: BatchBuilder) -> Iterator[Batch]:
        if not self._training and (not self._resumed or self._step == self._steps):
            self._step = 0
        elif self._finished:
            raise TokenloomError(
                f"This run has served its {self._steps:,} steps. For more passes set epochs in the recipe, and loop "
                "once or over loader.epoch(e). To serve the same batches again, call loader.seek(0)."
            )
        self._resumed = False
        return self._serve(maker, self._steps)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """Serves one epoch, and moves the loader. After a restore, what was served before is not served again."""
        maker, run = self._maker, self._maker.members.run
        if run.by_epochs:
            if not 0 <= epoch < len(run.stretches):
                raise TokenloomError(f"There is no epoch {epoch}: the run has {len(run.stretches)}. Raise epochs.")
            first, end = run.stretches[epoch].first, run.stretches[epoch].end
        else:
            bound = 1
            while bound < self._end and maker.epoch(bound) <= epoch:
                bound *= 2
            steps = range(min(bound, self._end))
            first, end = (bisect.bisect_left(steps, number, key=maker.epoch) for number in (epoch, epoch + 1))
            if epoch < 0 or first == self._end:
                raise TokenloomError(f"There is no epoch {epoch} within the run's steps. Raise steps.")
        if not (self._resumed and self._step >= first):
            self._step, self._finished = first, False
        self._resumed = self._resumed and self._step >= end
        return self._serve(maker, end)

    def _serve(self, maker: BatchBuilder, end: int) -> Iterator[Batch]:
        """The loops over a training run share its place. Each loop over another split has its own, until a seek."""
        self._ranks.check()
        if among_workers() and not self._divided_among_workers:
            raise TokenloomError(
                "Each of a DataLoader's workers would serve all of this loader's batches. Give the DataLoader a "
                "tokenloom.adapters.BatchDataset, which divides them."
            )
        return self._batches(maker, self._step, self._seeks, end)

    def _batches(self, maker: BatchBuilder, place: int, seeks: int, end: int) -> Iterator[Batch]:
        skipped = self._skipped

        def served_from(step: int) -> int | None:
            while step in skipped:
                step += 1
            return step if step < end else None

        last = self._steps - 1
        while last in skipped:
            last -= 1
        remote = any(member.remote for member in maker.members.all)
        with contextlib.closing(Prefetcher(maker.make, lambda step: served_from(step + 1), remote)) as prefetcher:
            self._prefetchers.add(prefetcher)
            while (step := served_from(self._step if self._training or seeks != self._seeks else place)) is not None:
                if self._maker.members is not maker.members:
                    raise TokenloomError("A state was loaded that this loop does not follow. Load it before the loop.")
                batch = maker.deliver(prefetcher.get(step))
                self._step = place = step + 1
                seeks = self._seeks
                if step == last and end == self._steps:  # the caller may never ask for another
                    self._finished = self._training
                yield batch
        self._step = max(self._step, end)
        self._finished = self._training and self._step == self._steps

    def seek(self, step: int) -> None:
        """Makes `step` the next one that is served."""
        step = operator.index(step)
        if not 0 <= step <= self._end:
            raise _NoSuchStep(f"Cannot seek to step {step:,}: {self._range()}.")
        self._step, self._finished, self._resumed = step, False, True
        self._seeks += 1

    def _range(self) -> str:
        return f"the run has steps 0 to {self._end - 1:,}"

    def state_dict(self) -> dict[str, Any]:
        """A little JSON, the same on every rank. Batches that were prefetched but not served do not count."""
        return self._state_at(self._step)

    def _state_at(self, step: int) -> dict[str, Any]:
        members = self._maker.members
        return states.save(members.run, members.facts, self._split, step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, on any number of ranks. Refuses it if the steps before it would now be other ones."""
        members, recipe = self._maker.members, as_recorded(self._recipe, self._maker.members, state)
        if recipe is not self._recipe:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TokenloomWarning)  # they were given when the loader was made
                members = OpenRun(recipe, self._split, False, self._augment, like=members)
        try:
            step = states.restore(members.run, members.facts, self._split, upgrade_state(state, members.facts))
        except states.PastChanged as error:
            raise TokenloomError(f"{error}{hint_about_copies(members, state)}") from None
        if recipe is not self._recipe:
            for name in recipe.sources:
                if recipe.sources[name].held_out_copies != self._recipe.sources[name].held_out_copies:
                    message = f'Source "{name}" goes on with its copies of held-out documents, as this run began.'
                    warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            self._recipe = recipe
            self._adopt(members, self._maker.presentation, self._maker.tensors)
        self.seek(step)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Stands for all the global batches of the run. Ranks that differ in it have different recipes or data."""
        members = self._maker.members
        past = states.past(members.run, members.facts, self._steps)
        order = [self._recipe.order_version] if members.run.differs_from_order_1 else []
        return digest(self._split, self._steps, sorted(self._skipped), past, *order)

    @property
    def splits(self) -> list[str]:
        return list(self._maker.members.splits)

    @property
    def labels(self) -> dict[str, list[str]]:
        """For each source of choices, its distinct labels in the order that `target` counts, before any rewording."""
        return {member.name: member.tables.label_names() for member in self._maker.members.all if member.tables}

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode(text)` and `decode(ids)`. None where neither the recipe nor a store names one."""
        vocabulary = self._maker.members.vocabulary
        return vocabulary.load() if vocabulary and vocabulary.has_tokenizer else None

    @property
    def vocab_size(self) -> int | None:
        """The largest id plus one, added tokens included."""
        vocabulary = self._maker.members.vocabulary
        return None if vocabulary is None else vocabulary.size

    @property
    def bos_id(self) -> int | None:
        vocabulary = self._maker.members.vocabulary
        return None if vocabulary is None else vocabulary.bos_id

    @property
    def eos_id(self) -> int | None:
        vocabulary = self._maker.members.vocabulary
        return None if vocabulary is None else vocabulary.eos_id

    def close(self) -> None:
        """Stops prefetching, and lets go of the stores once no batch refers to them."""
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        if self._open is not None:
            self._open.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> _Pickled:
        maker = self._maker
        members, cache = maker.members, maker.members.cache
        recipe = self._recipe.model_copy(update={"cache_dir": cache.shared.text})
        return _Pickled(
            recipe=pinned(recipe, members.folders),
            split=self._split,
            prepare=self._prepare,
            augment=self._augment,
            ranks=self._ranks,
            presentation=maker.presentation,
            tensors=maker.tensors,
            facts=members.facts,
            step=self._step,
        )

    def __setstate__(self, saved: _Pickled) -> None:
        self._recipe, self._prepare, self._augment = saved.recipe, saved.prepare, saved.augment
        with warnings.catch_warnings(action="ignore", category=TokenloomWarning):  # the original has given them
            members = OpenRun(saved.recipe, saved.split, saved.prepare, saved.augment)
        for name in saved.facts.keys() | members.facts.keys():
            if saved.facts.get(name) != members.facts.get(name):
                raise TokenloomError(
                    f'Source "{name}" has changed since this loader was pickled, so it would serve other batches than '
                    "the original. Make the loader from its recipe, and pickle it again."
                )
        self._start(members, saved.ranks, saved.presentation, saved.tensors)
        self._step, self._resumed = saved.step, self._training
