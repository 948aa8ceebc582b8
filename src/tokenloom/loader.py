"""The loader: a place in a run, and the batches from there on."""

import bisect
import contextlib
import functools
import operator
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from tokenloom.batch.batch import Batch
from tokenloom.batch.formats import FORMATS
from tokenloom.batch.maker import Maker
from tokenloom.batch.members import Members
from tokenloom.batch.prefetch import Prefetcher
from tokenloom.batch.ranks import find_rank, process_group
from tokenloom.batch.recorded import as_recorded, hint_about_copies
from tokenloom.batch.repeats import about_repeats
from tokenloom.batch.tensors import Tensors
from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.hashing import digest
from tokenloom.order import state as states
from tokenloom.order.run import FOREVER
from tokenloom.preparing.stand_in import without_records
from tokenloom.recipe import RecipeLike, load_recipe
from tokenloom.tokenizer import Tokenizer


class _NoSuchStep(TokenloomError, IndexError):
    pass


class _Endless(TokenloomError, TypeError):
    """Also a TypeError, which is what list() and progress bars take to mean that there is no length."""


class Loader:
    """Serves the batches of a recipe. Batch N is a pure function of the recipe, the data and N.

    `recipe` is a path, a dict or a Recipe, and `overrides` replace its keys. Rank r of W takes rows r, r + W, ... of
    each step. `prepare=False` makes a cache miss an error, and `augment=False` turns off crops and dropout.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        *,
        split: str = "train",
        rank: int | None = None,
        world_size: int | None = None,
        format: str = "shifted",
        tensors: str | None = None,
        device: Any = None,
        prepare: bool = True,
        augment: bool = True,
        **overrides: Any,
    ) -> None:
        if format not in FORMATS:
            raise TokenloomError(f'There is no format "{format}". {nearest(str(format), FORMATS)}')
        self.rank, self.world_size = find_rank(rank, world_size)
        self._rank_given = rank is not None or world_size is not None
        self._format, self._handover, self._split = format, Tensors(tensors, device), split
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
        self._open: Maker | None = None
        self._recipe = load_recipe(recipe, **overrides)
        members = Members(self._recipe, split, prepare, augment)
        self._adopt(members)
        self._arguments: dict[str, Any] = {
            "split": split,
            "format": format,
            "tensors": tensors,
            "device": device,
            "augment": augment,
        }
        self._training = members.training
        self._skipped = self._recipe.skip_steps if members.training else frozenset()
        self._step, self._finished, self._resumed = 0, False, False
        for message in about_repeats(members):
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
        if uneven := sorted({stage.batch_size for stage in members.run.stages if stage.batch_size % self.world_size}):
            message = f"batch_size {uneven[0]} is no multiple of {self.world_size} ranks, so some get an empty row."
            warnings.warn(message, TokenloomWarning, stacklevel=2)

    def _adopt(self, members: Members) -> None:
        """Serves these from now on."""
        self.close()
        self._open = Maker(members, self.rank, self.world_size, self._format, self._handover)
        self._steps, self._end = members.run.steps, members.run.end
        vars(self).pop("fingerprint", None)

    @property
    def _maker(self) -> Maker:
        if self._open is None:
            raise TokenloomError("This loader is closed. Make a new one.")
        return self._open

    @property
    def step(self) -> int:
        """The step that `for` serves next."""
        return self._step

    def __len__(self) -> int:
        """The steps of the whole run, with those in `skip_steps`."""
        if self._steps == FOREVER:
            raise _Endless("A run with steps: forever has no length.")
        return self._steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        """The batch of any step. Does not move the loader."""
        step = operator.index(step)
        if -self._steps <= step < 0 and self._steps != FOREVER:
            step += self._steps
        if not 0 <= step < self._end:
            raise _NoSuchStep(f"There is no step {step:,}: {self._range()}.")
        return self._maker.deliver(self._maker.make(step))

    def __getitems__(self, steps: object) -> NoReturn:
        """A DataLoader calls this to stack items as if they were rows, and a trainer would divide them among ranks."""
        raise TokenloomError(
            "A loader serves whole batches, already divided among the ranks, so a DataLoader would lose rows. Loop "
            "over it, or use tokenloom.adapters: with_loader(Trainer) for a Trainer, BatchDataset for a DataLoader."
        )

    def __iter__(self) -> Iterator[Batch]:
        maker = self._maker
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

    def _serve(self, maker: Maker, end: int) -> Iterator[Batch]:
        self._check_rank()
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
            while (step := served_from(self._step)) is not None:
                batch = self._maker.deliver(prefetcher.get(step))
                self._step = step + 1
                if step == last and end == self._steps:  # the caller may never ask for another
                    self._finished = self._training
                yield batch
        self._step = max(self._step, end)
        self._finished = self._training and self._step == self._steps

    def _check_rank(self) -> None:
        """Lightning and mp.spawn start their ranks after the script's own code has run, and set no RANK before it."""
        group = process_group()
        if not self._rank_given and group is not None and group != (self.rank, self.world_size):
            raise TokenloomError(
                f"This loader was made as rank {self.rank} of {self.world_size}, and torch.distributed has since "
                f"made this process rank {group[0]} of {group[1]}, so rows would be doubled or lost. Make it after "
                "init_process_group, or pass rank and world_size. In Lightning, use tokenloom.adapters.DataModule."
            )

    def seek(self, step: int) -> None:
        """Makes `step` the next one that is served."""
        step = operator.index(step)
        if not 0 <= step <= self._end:
            raise _NoSuchStep(f"Cannot seek to step {step:,}: {self._range()}.")
        self._step, self._finished, self._resumed = step, False, True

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
                members = Members(recipe, self._split, False, self._arguments["augment"], like=members)
        try:
            step = states.restore(members.run, members.facts, self._split, state)
        except states.PastChanged as error:
            raise TokenloomError(f"{error}{hint_about_copies(members, state)}") from None
        if recipe is not self._recipe:
            for name in recipe.sources:
                if recipe.sources[name].held_out_copies != self._recipe.sources[name].held_out_copies:
                    message = f'Source "{name}" goes on with its copies of held-out documents, as this run began.'
                    warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            self._recipe = recipe
            self._adopt(members)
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

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: dict[str, Any] = self._arguments | {"rank": self.rank, "world_size": self.world_size}
        cache = self._maker.members.cache
        arguments["cache_dir"] = cache.remote or cache.root
        recipe = without_records(self._recipe, self._maker.members.folders)
        return functools.partial(Loader, **arguments), (recipe,), (self.state_dict(), self._rank_given)

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        self.load_state_dict(state[0])
        self._rank_given = state[1]
        self._resumed = self._training
