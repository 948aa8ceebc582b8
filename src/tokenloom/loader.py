"""The loader: a place in a run, and the batches from there on."""

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from tokenloom.batch.batch import Batch
from tokenloom.batch.ranks import Ranks, among_workers
from tokenloom.batch.shape import FORMATS, Presentation
from tokenloom.batch.tensors import Tensors
from tokenloom.batch.transform import Transform
from tokenloom.cursor import Cursor
from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.hashing import digest
from tokenloom.models.fit import present
from tokenloom.models.structure import Model
from tokenloom.order import state as states
from tokenloom.order.history import History
from tokenloom.order.past import past
from tokenloom.order.run import FOREVER
from tokenloom.recipe import Recipe, RecipeLike, load_recipe
from tokenloom.sources.old_fingerprints import facts_for
from tokenloom.sources.only import Only
from tokenloom.sources.open_run import OpenRun
from tokenloom.sources.prepared_ref import pinned
from tokenloom.sources.repeats import about_repeats
from tokenloom.sources.resume import as_recorded, hint_about_copies, hint_about_percentages
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.transformers_format import write_files


class _NoSuchStep(TokenloomError, IndexError):
    """Also an IndexError, as a sequence raises."""


class _Endless(TokenloomError, TypeError):
    """Also a TypeError, which is what list() and progress bars take to mean that there is no length."""


@dataclass(frozen=True, kw_only=True)
class _Pickled:
    """All that a pickled loader holds."""

    recipe: Recipe
    split: str
    only: Only | None
    prepare: bool
    augment: bool
    ranks: Ranks
    presentation: Presentation
    tensors: Tensors
    transform: Transform | None
    facts: dict[str, Any]
    history: History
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

    `only` names the sources of a held-out split to serve, and with it the argument `steps` caps the loader.
    `transform(batch)` returns the batch to serve. If it changes the number of targets on several ranks, `recount` says
    whether each rank is to count those of all.
    """

    def __init__(
        self,
        recipe: RecipeLike,
        *,
        split: str = "train",
        only: str | Sequence[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        model: Any = None,
        format: str | None = None,
        tensors: str | None = None,
        device: Any = None,
        prepare: bool = True,
        augment: bool = True,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        recount: bool | None = None,
        **overrides: Any,
    ) -> None:
        if format is not None and format not in FORMATS:
            raise TokenloomError(f'There is no format "{format}". {nearest(str(format), FORMATS)}')
        ranks = Ranks.find(rank, world_size)
        known = None if model is None else Model.of(model)
        if device is None and tensors != "numpy" and known is not None:
            device = known.accelerator
        handover = Tensors(tensors, device)
        transforming = Transform.of(transform, recount)
        self._recipe = load_recipe(recipe, **overrides)
        self._prepare = prepare
        steps = self._recipe.steps if "steps" in overrides else None
        chosen = None if only is None else Only.of(only, split, steps)
        run = OpenRun(self._recipe, split, prepare, augment, only=chosen, history=History())
        if known is not None:
            run.check_synthetic_ids(known.vocab_size, known.name)
        self._start(Cursor(run, ranks, present(run, format, known, ranks.world_size == 1), handover, transforming))
        self.cursor.may_serve_in_workers = ranks.given and among_workers()
        for message in about_repeats(run):
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
        if not run.training and isinstance(steps, int) and steps < run.order.steps:
            message = (
                f'steps={steps} is the length of training, so "{split}" serves all its {run.order.steps:,} steps. To '
                "cap it, also pass only=, with the sources to serve."
            )
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
        if uneven := sorted(size for size in run.order.batch_sizes if size % self.world_size):
            message = f"batch_size {uneven[0]} is no multiple of {self.world_size} ranks, so some get an empty row."
            if all(stage.batch_size != uneven[0] for stage in run.order.stages):
                message += f" It is on a ramp: give that phase batch_multiple: {self.world_size}."
            warnings.warn(message, TokenloomWarning, stacklevel=2)

    def _start(self, cursor: Cursor) -> None:
        self.cursor = cursor
        """For adapters: its place, its open run and its batch builder."""
        self.rank = cursor.ranks.rank
        self.world_size = cursor.ranks.world_size

    @property
    def step(self) -> int:
        """The step that `for` serves next."""
        return self.cursor.step

    @property
    def format(self) -> str:
        """The format of its batches."""
        return self.cursor.builder.presentation.format

    def __len__(self) -> int:
        """The steps of the whole run, with those in `skip_steps`."""
        if self.cursor.steps == FOREVER:
            raise _Endless("A run with steps: forever has no length.")
        return self.cursor.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        """The batch of any step. Does not move the loader."""
        # A DataLoader without a batch_size differs from any other caller in nothing but its module.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.utils.data."):
            raise TokenloomError(_NOT_A_DATASET)
        cursor = self.cursor
        cursor.ranks.check()
        step = operator.index(step)
        if -cursor.steps <= step < 0 and cursor.steps != FOREVER:
            step += cursor.steps
        if not 0 <= step < cursor.end:
            raise _NoSuchStep(f"There is no step {step:,}: {self._range()}.")
        return cursor.builder.deliver(cursor.builder.build(step))

    def __getitems__(self, steps: object) -> NoReturn:
        """A DataLoader calls this to stack items as if they were rows, and a trainer would divide them among ranks."""
        raise TokenloomError(_NOT_A_DATASET)

    def __iter__(self) -> Iterator[Batch]:
        return self.cursor.loop(self.cursor.builder)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """Serves one epoch, and moves the loader. After a restore, what was served before is not served again."""
        return self.cursor.epoch(epoch)

    def seek(self, step: int) -> None:
        """Makes `step` the next one that is served."""
        step = operator.index(step)
        if not 0 <= step <= self.cursor.end:
            raise _NoSuchStep(f"Cannot seek to step {step:,}: {self._range()}.")
        self.cursor.seek(step)

    def _range(self) -> str:
        return f"the run has steps 0 to {self.cursor.end - 1:,}"

    def state_dict(self) -> dict[str, Any]:
        """A little JSON, the same on every rank. Batches that were prefetched but not served do not count."""
        return self.cursor.run.state_at(self.cursor.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, on any number of ranks. Refuses it if the steps before it would now be other ones."""
        run = self.cursor.run
        recipe = as_recorded(self._recipe, run, state)
        if recipe is not self._recipe:
            with warnings.catch_warnings(action="ignore", category=TokenloomWarning):  # they were given at the start
                run = OpenRun(recipe, run.split, False, run.augment, like=run, only=run.only, history=History())
        try:
            step = run.restore(state, facts_for(run, state))
        except states.PastChanged as error:
            hints = hint_about_percentages(recipe, error) + hint_about_copies(run, state)
            raise TokenloomError(f"{error}{hints}") from None
        if recipe is not self._recipe:
            for name in recipe.sources:
                if recipe.sources[name].held_out_copies != self._recipe.sources[name].held_out_copies:
                    message = f'Source "{name}" goes on with its copies of held-out documents, as this run began.'
                    warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            self._recipe = recipe
            self.cursor.adopt(run, self.cursor.builder.presentation, self.cursor.builder.tensors)
        vars(self).pop("fingerprint", None)
        self.seek(step)

    def set_shares(self, shares: Mapping[str, float | str], *, from_step: int | None = None, ramp: int = 0) -> None:
        """Adds a phase with these shares, by default from the next step on. Call it alike on every rank.

        A loop that is under way follows it. The state records it, so a resume or a replay needs no call.
        """
        self.cursor.set_shares(shares, from_step, ramp)
        vars(self).pop("fingerprint", None)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Stands for all the global batches of the run. Ranks that differ in it have different recipes or data."""
        run = self.cursor.run
        whole = past(run.order, run.facts, run.order.steps)
        version = [self._recipe.order_version] if run.order.differs_from_order_1 else []
        return digest(run.split, run.order.steps, sorted(run.skipped), whole, *version)

    @property
    def splits(self) -> list[str]:
        return list(self.cursor.run.splits)

    @property
    def source_names(self) -> list[str]:
        """What `batch.source_ids` counts: all the recipe's sources, or their groups, whatever the split and `only`."""
        return list(self.cursor.run.names)

    @property
    def labels(self) -> dict[str, list[str]]:
        """For each source whose targets are classes, their names in the order that it counts, before any rewording."""
        found = {source.name: source.tables.label_names() for source in self.cursor.run.sources}
        return {name: labels for name, labels in found.items() if labels is not None}

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode(text)` and `decode(ids)`. None where neither the recipe nor a store names one."""
        vocabulary = self.cursor.run.vocabulary
        return vocabulary.load() if vocabulary and vocabulary.has_tokenizer else None

    def save_tokenizer(self, folder: str | os.PathLike[str]) -> list[int]:
        """Writes the tokenizer for transformers, with the chat template and the stop of the training sources.

        Returns the ids at which generation should stop, for the `eos_token_id` of a generation config.
        """
        from tokenloom.sources.trained_tokenizer import TrainedTokenizer

        if "://" in os.fspath(folder):
            raise TokenloomError("save_tokenizer writes to a local folder, and got a URL. Save it here, and upload it.")
        trained = TrainedTokenizer.of(self.cursor.run)
        write_files(trained.files(), Path(folder).expanduser())
        return trained.stops

    @property
    def vocab_size(self) -> int | None:
        """The largest id plus one, added tokens included."""
        vocabulary = self.cursor.run.vocabulary
        return None if vocabulary is None else vocabulary.size

    @property
    def bos_id(self) -> int | None:
        vocabulary = self.cursor.run.vocabulary
        return None if vocabulary is None else vocabulary.bos_id

    @property
    def eos_id(self) -> int | None:
        vocabulary = self.cursor.run.vocabulary
        return None if vocabulary is None else vocabulary.eos_id

    def close(self) -> None:
        """Stops prefetching, and lets go of the stores once no batch refers to them."""
        self.cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> _Pickled:
        cursor = self.cursor
        run = cursor.run
        recipe = self._recipe.model_copy(update={"cache_dir": run.cache.shared.text})
        return _Pickled(
            recipe=pinned(recipe, run.ungrouped_files),
            split=run.split,
            only=run.only,
            prepare=self._prepare,
            augment=run.augment,
            ranks=cursor.ranks,
            presentation=cursor.builder.presentation,
            tensors=cursor.builder.tensors,
            transform=cursor.transform,
            facts=run.facts,
            history=run.history,
            step=cursor.step,
        )

    def __setstate__(self, saved: _Pickled) -> None:
        self._recipe = saved.recipe
        self._prepare = saved.prepare
        with warnings.catch_warnings(action="ignore", category=TokenloomWarning):  # the original has given them
            run = OpenRun(
                saved.recipe, saved.split, saved.prepare, saved.augment, only=saved.only, history=saved.history
            )
        for name in saved.facts.keys() | run.facts.keys():
            if saved.facts.get(name) != run.facts.get(name):
                raise TokenloomError(
                    f'Source "{name}" has changed since this loader was pickled, so it would serve other batches than '
                    "the original. Make the loader from its recipe, and pickle it again."
                )
        self._start(Cursor(run, saved.ranks, saved.presentation, saved.tensors, saved.transform))
        self.cursor.step = saved.step
        self.cursor.sought = run.training
