"""Checks that the sources and keys of a recipe make a run, before and after it is laid out."""

import warnings
from collections.abc import Mapping

from tokenloom.batch.run_source import RunSource
from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS
from tokenloom.order.run import Run
from tokenloom.order.shuffles import SHUFFLES
from tokenloom.order.timetable import in_steps
from tokenloom.recipe import Recipe
from tokenloom.recipe.key_groups import key_names
from tokenloom.splits import train_first
from tokenloom.store.files import StoreFiles
from tokenloom.store.manifest import BY_FIELD


def common_kind(kinds: dict[str, Kind]) -> Kind:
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


def require_known_sizes(recipe: Recipe) -> None:
    """Asks for a missing size before any work is done, where the kinds are known already."""
    _require(recipe, "batch_size")
    if all(one.synthetic or (one.kind and KINDS[one.kind].needs_seq_len) for one in recipe.sources.values()):
        _require(recipe, "seq_len")


def for_order(recipe: Recipe, kind: Kind) -> Recipe:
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


def check_split(recipe: Recipe, split: str, offered: dict[str, list[str]], stores: Mapping[str, StoreFiles]) -> None:
    """Raises if no source has this split, or one with a share cannot train. `offered` has each one's splits."""
    splits = train_first(name for own in offered.values() for name in own)
    if split not in splits:
        hint = nearest(split, splits)
        if split == "train" and any(BY_FIELD in files.manifest.counts for files in stores.values()):
            hint = "The split field of each record holds it out. To ignore that, set fields: {split: null}."
        elif any(split in files.whole.manifest.splits for files in stores.values()):
            hint = "select leaves none of its documents. Loosen it, or hold out more."
        elif split == "validation" and not stores:
            hint = "Write synthetic: {tokens: N, validation: M}."
        elif split == "validation":
            hint = "Set holdout on a source, or give it validation files."
        raise TokenloomError(f'No source has a "{split}" split. {hint}')
    for name, own in offered.items():
        if split == "train" and split not in own and recipe.sources[name].share is not None:
            raise TokenloomError(f'Source "{name}" has a share, but no train split (found: {", ".join(own)}).')


def check_room(recipe: Recipe, sources: list[RunSource], download_bytes: int) -> None:
    size = sum(source.index.tokens * source.index.itemsize for source in sources if source.fetches_blocks)
    if not SHUFFLES[recipe.shuffle].is_local and size > download_bytes:
        message = (
            f"The remote sources have {size / 1e6:,.0f} MB of tokens, more than download_bytes, so shuffling all "
            "of them fetches the same blocks again and again. Set shuffle: blocks, or lanes on several machines."
        )
        warnings.warn(message, TokenloomWarning, stacklevel=4)


def check_joins(recipe: Recipe, order: Run) -> None:
    """Warns of a source that would join after the end. That is no error, since a trial may cut a run short."""
    for name, source in recipe.ordered() if order.training else ():
        if source.from_step and source.from_step >= order.steps:
            message = (
                f'Source "{name}" has from_step: {source.from_step}, and the run ends after {order.steps:,} '
                "steps, so it is never served. Lower from_step, or lengthen the run."
            )
            warnings.warn(printable(message), TokenloomWarning, stacklevel=4)


def check_length(recipe: Recipe, order: Run) -> None:
    if not (order.training and recipe.drop_last and order.by_epochs):
        return
    if not order.steps:
        raise TokenloomError(
            f"An epoch has {order.stretches[0].stop} rows, fewer than batch_size ({recipe.batch_size}), and "
            "drop_last leaves no step. Lower batch_size, or turn drop_last off."
        )
    rows = sum(stretch.stop - stretch.start for stretch in order.stretches)
    if dropped := rows - order.steps * order.stretches[0].batch_size:
        message = f"drop_last leaves out {dropped:,} of the run's {rows:,} rows."
        warnings.warn(message, TokenloomWarning, stacklevel=4)
