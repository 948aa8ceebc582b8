"""Reads one record's ids, and which of them are trained."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints
from tokenloom.errors import BadRecord, TokenloomError
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.advice import listed
from tokenloom.kinds.unused_fields import fields_line, quoted
from tokenloom.read import Field
from tokenloom.read.names import squashed
from tokenloom.store.shard import GivenIds

IGNORED = -100
"""The label of a token that is not trained."""


@dataclass(frozen=True)
class Sequence:
    """A record's tokens without its padding."""

    ids: Ints
    trained: Array | None
    """A flag for each id. None where the record has neither labels nor a mask."""
    given: GivenIds
    """Where each stood in the record."""


@functools.lru_cache(256)
def _usual_fields(names: tuple[Any, ...]) -> dict[str, list[str]]:
    """For records with these fields, those that have a usual name of each role."""
    by_name = {squashed(name): name for name in names}
    return {
        role: [by_name[name] for name in map(squashed, usual) if name in by_name]
        for role, usual in field_names.IDS.items()
    }


class SequenceReader:
    """Finds each role's field, as the source's `fields` says and else by its usual names, and checks their values."""

    def __init__(self, fields: Mapping[str, str | None]) -> None:
        if fields.get("input_ids", "") is None:
            raise TokenloomError("fields: input_ids is null, which leaves nothing to read. Name a field.")
        self._given = dict(fields)
        self._named = {role: Field(spec, role) for role, spec in fields.items() if spec is not None}
        self._named_roots = frozenset(root for field in self._named.values() for root in field.roots)

    def values(self, record: dict[str, Any]) -> list[tuple[str, str, Any]]:
        """(role, field, value) of all that the record has. Several masks may apply at once."""
        found = [(role, field.spec, field.get(record)) for role, field in self._named.items()]
        for role, names in _usual_fields(tuple(record)).items():
            if role not in self._given:
                free = [name for name in names if name not in self._named_roots]
                found += [(role, name, record[name]) for name in (free if role == "mask" else free[:1])]
        return [(role, name, value) for role, name, value in found if role == "input_ids" or not _is_null(value)]

    def has_mask(self, record: dict[str, Any]) -> bool:
        with contextlib.suppress(BadRecord):  # reported when the record is encoded
            return any(role in ("labels", "mask") for role, _, _ in self.values(record))
        return False

    def read(self, record: dict[str, Any]) -> Sequence:
        """Raises BadRecord. A token is trained only if the labels and every mask say so."""
        values = self.values(record)
        # 1. The ids, and a number for each of them from every other field.
        ids = next((self._numbers(*entry) for entry in values if entry[0] == "input_ids"), None)
        if ids is None:
            lists = [str(name) for name, value in record.items() if isinstance(value, list | np.ndarray)]
            remedy = fields_line({"input_ids": lists[0] if len(lists) == 1 else "NAME"})
            raise BadRecord(f'no "input_ids" field (found: {listed(record)}). Set {remedy}.')
        others = [(role, name, self._numbers(role, name, value)) for role, name, value in values if role != "input_ids"]
        for role, name, numbers in others:
            if len(numbers) != len(ids):
                raise BadRecord(
                    f"{quoted([name])} has {len(numbers):,} values for {len(ids):,} ids. Give it one for each id. "
                    f"To ignore it, set {self.without(role)}."
                )
        # 2. Remove the padding.
        real: Array | slice = slice(None)
        for role, name, numbers in others:
            if role == "attention_mask":
                real = self._flags(role, name, numbers)
        size = len(ids)
        ids = ids[real]
        # 3. Combine the labels and the masks.
        trained = None
        for role, name, numbers in others:
            if role != "attention_mask":
                flags = (
                    _labelled(name, numbers[real], ids) if role == "labels" else self._flags(role, name, numbers[real])
                )
                trained = flags if trained is None else trained & flags
        return Sequence(ids, trained, GivenIds(size, np.arange(size)[real]))

    def without(self, role: str) -> str:
        """The `fields` line that leaves a role empty."""
        return fields_line({**self._given, role: None})

    def _numbers(self, role: str, name: str, value: Any) -> Ints:
        array = _whole_numbers(value)
        if array is None or (role == "input_ids" and array.dtype == bool and len(array)):
            remedy = "Mend it." if role == "input_ids" else f"Mend it. To ignore it, set {self.without(role)}."
            raise BadRecord(f"{quoted([name])} is no list of whole numbers. {remedy}")
        return array.astype(np.int64, copy=False)

    def _flags(self, role: str, name: str, numbers: Ints) -> Array:
        if (numbers >> 1).any():
            raise BadRecord(
                f"{quoted([name])} has the value {numbers[np.argmax(numbers >> 1 != 0)]}, and a mask has only 0 and 1. "
                f"Mend it. To ignore it, set {self.without(role)}."
            )
        return numbers == 1


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _whole_numbers(value: Any) -> Array | None:
    """A list, an array, a tensor of one row, or a table's cell such as "[1, 2]" or "1 2". None for anything else."""
    try:
        if isinstance(value, str):
            items = value.strip().strip("[]()").replace(",", " ").lower().split()
            value = msgspec.json.decode(f"[{','.join(items)}]")
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        return None
    if array.dtype.kind == "f" and not ((np.abs(array) < 1 << 53) & (array == np.floor(array))).all():
        return None
    return array


def _labelled(name: str, labels: Ints, ids: Ints) -> Array:
    """Flags the ids that have a label. Raises unless each such label is its id."""
    trained = labels != IGNORED
    wrong = np.flatnonzero(trained & (labels != ids))
    if not len(wrong):
        return trained
    if trained[:-1].any() and (labels[:-1] == ids[1:])[trained[:-1]].all():
        raise BadRecord(
            f"{quoted([name])} is shifted: label i is id i + 1. Batches are shifted when they are made, so give labels "
            f"that line up with the ids. In a map, that is [{IGNORED}, *labels[:-1]]."
        )
    at = wrong[0]
    raise BadRecord(
        f"{quoted([name])} differs from the ids: value {at:,} is {labels[at]}, and that id is {ids[at]}. Each label is "
        f"its id, or {IGNORED} where it is not trained. If the labels are an answer, append them to the ids in a map."
    )
