"""Takes the fields that `keep` and `holdout` name from each record, and attaches them to its documents."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord
from tokenloom.hashing import key
from tokenloom.read import Field
from tokenloom.recipe import Source
from tokenloom.recipe.values import name_of_value
from tokenloom.store.kept_values import KeptValues
from tokenloom.store.shard import HOLDOUT_KEYS, Encoded

# Leading zeros and plus signs mark an id or a telephone number, which stays text.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_WORDS = {"": None, "true": True, "false": False}


def keep_settings(source: Source) -> dict[str, Any]:
    """JSON for what these keys add to a shard."""
    found: dict[str, Any] = {}
    if source.keep:
        found["keep"] = {name: [kept.field, kept.per] for name, kept in source.keep.items()}
    if source.holdout_keys.by is not None:
        found["holdout's by"] = source.holdout_keys.by
    return found


class KeptFields:
    """Can be pickled, and used from several threads at once."""

    def __init__(self, source: Source) -> None:
        keep = source.keep or {}
        self._fields = {name: Field(kept.field, "keep") for name, kept in keep.items()}
        self._per = {name: kept.per for name, kept in keep.items()}
        by = source.holdout_keys.by
        self._by = None if by is None else Field(by, "holdout")
        fields = [*self._fields.values(), *filter(None, [self._by])]
        self.roots = frozenset(root for field in fields for root in field.roots)
        """The top-level fields that it reads."""

    def attach(self, encoded: Encoded, records: list[Any], untyped: bool) -> tuple[Encoded, list[tuple[int, str]]]:
        """The documents with their values, or else (record, cause and remedy) of those whose values are bad.

        `untyped` says that the records come from a table, whose numbers are text.
        """
        if not self.roots or not len(encoded.records):
            return encoded, []
        own = [records[number] for number in encoded.records.tolist()]
        try:
            return self._attached(encoded, own, encoded.lengths.tolist(), untyped), []
        except BadRecord as together:
            problems: dict[int, str] = {}
            sound: list[int] = []  # the first, beside which a change of shape shows
            for at, number in enumerate(encoded.records.tolist()):
                tried = [*sound, at]
                try:
                    self._attached(encoded, [own[one] for one in tried], encoded.lengths[tried].tolist(), untyped)
                    sound = tried[:1]
                except BadRecord as error:
                    problems.setdefault(number, str(error))
            return encoded, list(problems.items()) or [(int(encoded.records[0]), str(together))]

    def _attached(self, encoded: Encoded, records: list[Any], lengths: list[int], untyped: bool) -> Encoded:
        kept = {}
        for name, field in self._fields.items():
            values = _read(field, records, untyped)
            if self._per[name] == "document":
                kept[name] = _of_documents(field, values)
                continue
            arrays = [_for_tokens(field, self._per[name], *pair) for pair in zip(values, lengths, strict=True)]
            if len(shapes := {array.shape[1:] for array in arrays}) > 1:
                listed = " and ".join(map(str, sorted(shapes)))
                raise BadRecord(f'the values of "{field.spec}" for one token have the shapes {listed}. Give them one.')
            kept[name] = KeptValues.of_tokens(arrays)
        extras = encoded.extras
        if self._by is not None:
            keys = [key(name_of_value(value)) for value in _read(self._by, records, untyped)]
            extras = extras | {HOLDOUT_KEYS: np.array(keys, np.uint64)}
        return replace(encoded, kept=kept, extras=extras)


def _read(field: Field, records: list[Any], untyped: bool) -> list[Any]:
    try:
        values = [record[field.spec] for record in records]
    except KeyError:
        values = list(map(field.get, records))
    return list(map(_typed, values)) if untyped else values


def _typed(cell: Any) -> Any:
    """A table's cell as JSON would have had it."""
    if not isinstance(cell, str):
        return cell
    if found := _NUMBER.fullmatch(cell.strip()):
        return float(cell) if found[2] or found[3] else int(cell)
    return _WORDS.get(cell.strip().lower(), cell)


def _of_documents(field: Field, values: list[Any]) -> KeptValues:
    try:
        return KeptValues.of_documents(values)
    except (TypeError, UnicodeEncodeError) as error:
        raise BadRecord(f'the "{field.spec}" field cannot be kept: {error}. Convert it with a map.') from None


def _for_tokens(field: Field, per: str, value: Any, tokens: int) -> Array:
    """A row for each token. Under `per: target`, value i belongs to token i + 1, and the first token gets zeros."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise BadRecord(f'the "{field.spec}" field is no list of numbers, or of lists of one length. Mend the record.')
    if per == "token" and len(array) == tokens:
        return array
    if per == "target" and len(array) in (tokens - 1, tokens):
        return np.concatenate([np.zeros((1, *array.shape[1:]), array.dtype), array[: tokens - 1]])
    raise BadRecord(
        f'the "{field.spec}" field has {len(array):,} values, and the document has {tokens:,} tokens, with any BOS '
        f"and EOS. per: token takes one value for each of these. per: target takes {tokens - 1:,}, of which the first "
        "is about the second token, as a model's first output is."
    )
