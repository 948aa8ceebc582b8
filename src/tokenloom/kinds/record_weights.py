"""Reads a record's weight and gives it to the record's document, for the kinds whose records have no turns."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tokenloom.arrays import Array, bounds
from tokenloom.errors import BadFile, BadRecord, printable
from tokenloom.kinds.chat.weights import WEIGHTED, ZERO_WEIGHT, allowed_weights, read_weight, storable
from tokenloom.kinds.encoder import fields_in_use
from tokenloom.kinds.field_names import RECORD_WEIGHT
from tokenloom.kinds.unused_fields import fields_line, quoted
from tokenloom.read import Field
from tokenloom.read.columns import field_names
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.store.shard import TOKENS, Encoded

ROLE = "weight"
_BARE = "weight"
"""The one usual name that may also stand for a measurement."""
_ODD = np.uint64(0x9E3779B97F4A7C15)

S = TypeVar("S", bound=Source)


def without_weight(source: S) -> S:
    """The source without this role, since naming a weight says nothing about the other fields."""
    fields = {role: spec for role, spec in (source.fields or {}).items() if role != ROLE}
    return source.model_copy(update={"fields": fields or None})


def weighted_hashes(hashes: Array, weights: Array) -> Array:
    """The documents' hashes, with each weight other than 1 mixed into the hash of the tokens."""
    bits = weights.astype(np.float32).view(np.uint32).astype(np.uint64)
    hashes = hashes.copy()
    hashes[:, TOKENS] ^= np.where(weights == 1, np.uint64(0), bits * _ODD)
    return hashes


class RecordWeights:
    """Takes the weight from the field that `fields` names, and else from one with a usual name."""

    def __init__(self, source: Source, first: list[Any], bare_is_clear: bool) -> None:
        """Without `bare_is_clear`, a number under the name `weight` may be metadata, and the user is asked."""
        self._fields = dict(source.fields or {})
        self._bare_is_clear = bare_is_clear
        usual = frozenset(map(squashed, RECORD_WEIGHT))
        spec = self._fields.get(ROLE)
        self._named = None if spec is None else Field(spec, ROLE)
        # A field in another role is no weight, and a kept one is for the user's own loss.
        others = [spec for role, spec in self._fields.items() if spec and role != ROLE]
        specs = [part.strip() for spec in others for part in ([spec] if "{" in spec else spec.split(","))]
        specs += [kept.field for kept in (source.keep or {}).values()]
        taken = {squashed(root) for spec in specs if spec for root in Field(spec, ROLE).roots}
        taken |= fields_in_use(source) & (set() if bare_is_clear else {_BARE})
        self._usual = frozenset() if ROLE in self._fields else usual - taken
        self.roots = self._named.roots if self._named else frozenset(RECORD_WEIGHT if self._usual else ())
        """The top-level fields that it may read."""
        self.used = frozenset(map(squashed, self.roots)) if self._named else self._usual
        """The squashed names that are not to be listed as unused."""
        if not (bare_is_clear or self._named):
            self.used -= {_BARE}
        self.may_be_missing = bool(self._named) and (squashed(spec) in usual or any(map(self._has_named, first)))
        """Whether a record may lack the named field. A name that no first record has is probably misspelled."""
        self.notes = list(self._notes(first))

    def _has_named(self, record: dict[str, Any]) -> bool:
        assert self._named is not None
        with contextlib.suppress(BadRecord):
            self._named.get(record)
            return True
        return False

    def _notes(self, first: list[Any]) -> Iterator[str]:
        names = self._names_in(first)
        for record in first if names else ():
            with contextlib.suppress(BadRecord):  # reported when the record is encoded
                name, weight = self._read(record, names)
                if weight != 1 and not math.isnan(weight):
                    yield f"Each record is weighted by its {quoted([name])}. {self._how_to_ignore()}"
                    return

    def _how_to_ignore(self) -> str:
        return f"If it is no weight of the loss, set {fields_line(self._fields | {ROLE: None})}."

    def _names_in(self, records: list[Any]) -> list[str]:
        """The fields of these records that have a usual name of a weight."""
        names = field_names(records) if self._usual else ()
        return sorted(name for name in names if squashed(name) in self._usual)

    def _read(self, record: dict[str, Any], names: list[str]) -> tuple[str, float]:
        """A record's field and its weight, which is NaN where the user has to be asked. Raises BadRecord."""
        if self._named is not None:
            if self.may_be_missing and not self._has_named(record):
                return self._named.spec, 1
            return self._named.spec, self._checked(self._named.spec, self._named.get(record))
        names = [name for name in names if name in record]
        if clear := [name for name in names if squashed(name) != _BARE]:
            found = {self._checked(name, record[name]): name for name in clear if not _is_blank(record[name])}
            if len(found) > 1:
                remedy = fields_line(self._fields | {ROLE: clear[0]})
                raise BadRecord(f"{quoted(found.values())} give it different weights. Choose one, as in {remedy}.")
            return next(((name, weight) for weight, name in found.items()), ("", 1))
        for name in names:
            if self._bare_is_clear and _is_number(record[name]):
                return name, self._checked(name, record[name])
            if read_weight(name, record[name], is_named=True) not in (None, 1):
                return name, self._checked(name, record[name]) if self._bare_is_clear else math.nan
        return "", 1

    def _checked(self, name: str, value: Any) -> float:
        if _is_blank(value):
            return 1
        if (weight := read_weight(name, value, is_named=True)) is None:
            raise BadRecord(
                f"its {quoted([name])} is {printable(repr(value)):.40}, {allowed_weights(name, is_named=True)} "
                f"{self._how_to_ignore()}"
            )
        return storable(weight) if weight else 0

    def encode(self, records: list[Any], encode: Callable[[list[Any]], Iterator[Encoded]]) -> Iterator[Encoded]:
        """What `encode` makes of the records, with their weights. It is not given those of weight 0."""
        names = self._names_in(records)
        if not (names or self._named):
            yield from encode(records)
            return
        # 1. Read the weights. A record with a bad one is left out, as one of weight 0 is.
        weights = np.zeros(len(records), np.float32)
        problems = []
        dropped = []
        for number, record in enumerate(records):
            try:
                weights[number] = weight = self._read(record, names)[1]
            except BadRecord as error:
                problems.append((number, str(error)))
                continue
            if not weight:
                dropped.append((number, ZERO_WEIGHT))
        # 2. Encode the others. Only a record that gives a document is worth a question.
        kept = np.flatnonzero(weights)
        for part in encode([records[number] for number in kept.tolist()]):
            part = part.of_records(kept)
            for number in part.records[np.isnan(weights[part.records])][:1].tolist():
                raise BadFile(self._question(records[number], names), number)
            yield _with_weights(part, weights[part.records])
        if problems or dropped:
            yield replace(part.without_documents(), problems=problems, dropped=dropped)

    def _question(self, record: dict[str, Any], names: list[str]) -> str:
        name = self._read(record, names)[0]
        return (
            f"its {quoted([name])} is {printable(str(record[name])):.40}, which may be a weight of the loss or a "
            f"measurement. To weigh each record by it, and leave out those of weight 0, set "
            f"{fields_line(self._fields | {ROLE: name})}. {self._how_to_ignore()}"
        )


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_number(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        float(value)
        return True
    return False


def _with_weights(part: Encoded, weights: Array) -> Encoded:
    """Gives each document's weight to all its trained tokens."""
    if (weights == 1).all():
        return part
    # The first tokens of a very long document came ahead of it, so it starts before 0.
    edges = bounds(part.lengths) + len(part.tokens) - part.lengths.sum()
    runs = np.column_stack([edges[:-1], edges[1:]]) if part.runs is None else part.runs
    of_runs = weights[np.searchsorted(edges, runs[:, 0], "right") - 1]
    return replace(
        part,
        weights=np.column_stack([runs, of_runs.astype(np.float64)])[of_runs != 1],
        hashes=weighted_hashes(part.hashes, weights),
        counts={**part.counts, WEIGHTED: int((weights != 1).sum())},
    )
