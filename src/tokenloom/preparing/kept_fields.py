"""Takes the fields that `keep` and `holdout` name from each record, and attaches them to its documents."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import BadRecord
from tokenloom.hashing import key
from tokenloom.read import Field, LongText
from tokenloom.recipe import Source
from tokenloom.recipe.values import name_of_value
from tokenloom.store.kept_values import KeptValues
from tokenloom.store.shard import HOLDOUT_KEYS, Encoded, GivenIds

# Leading zeros and plus signs mark an id or a telephone number, which stays text. So does a hash such as 683e72, whose
# exponent has neither a sign nor a point before it.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(\.[0-9]+(?:[eE][-+]?[0-9]{1,3})?|[eE][-+][0-9]{1,3})?")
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

    def __init__(self, source: Source, first: list[Any]) -> None:
        keep = source.keep or {}
        self._fields = {name: Field(kept.field, "keep") for name, kept in keep.items()}
        self._per = {name: kept.per for name, kept in keep.items()}
        by = source.holdout_keys.by
        self._by = None if by is None else Field(by, "holdout")
        fields = [*self._fields.values(), *filter(None, [self._by])]
        self.roots = frozenset(root for field in fields for root in field.roots)
        """The top-level fields that it reads."""
        self.text_columns = sorted(name for name, field in self._fields.items() if _is_mostly_text(field, first))
        """In a table, their cells stay text even where one spells a number, as an id may by chance."""

    def attach(self, encoded: Encoded, records: list[Any], untyped: bool) -> tuple[Encoded, list[tuple[int, str]]]:
        """The documents with their values, or else (record, cause and remedy) of those whose values are bad.

        `untyped` says that the records come from a table, whose numbers are text.
        """
        if not self.roots or not len(encoded.records):
            return encoded, []
        own = [records[number] for number in encoded.records.tolist()]
        sizes = [encoded.given.get(at, length) for at, length in enumerate(encoded.lengths.tolist())]
        try:
            return self._attached(encoded, own, sizes, untyped), []
        except BadRecord as together:
            problems: dict[int, str] = {}
            sound: list[int] = []  # the first, beside which a change of shape shows
            for at, number in enumerate(encoded.records.tolist()):
                tried = [*sound, at]
                try:
                    self._attached(encoded, [own[one] for one in tried], [sizes[one] for one in tried], untyped)
                    sound = tried[:1]
                except BadRecord as error:
                    problems.setdefault(number, str(error))
            return encoded, list(problems.items()) or [(int(encoded.records[0]), str(together))]

    def _attached(self, encoded: Encoded, records: list[Any], sizes: list[int | GivenIds], untyped: bool) -> Encoded:
        kept = {}
        for name, field in self._fields.items():
            values = _read(field, records, untyped and name not in self.text_columns)
            if self._per[name] == "document":
                kept[name] = _of_documents(field, values)
                continue
            arrays = [_for_tokens(field, self._per[name], *pair) for pair in zip(values, sizes, strict=True)]
            if len(shapes := {array.shape[1:] for array in arrays}) > 1:
                listed = " and ".join(map(str, sorted(shapes)))
                raise BadRecord(f'the values of "{field.spec}" for one token have the shapes {listed}. Give them one.')
            kept[name] = KeptValues.of_tokens(arrays)
        extras = encoded.extras
        if self._by is not None:
            keys = [key(name_of_value(value)) for value in _read(self._by, records, untyped)]
            extras = extras | {HOLDOUT_KEYS: np.array(keys, np.uint64)}
        return replace(encoded, kept=kept, extras=extras, given={})


def _read(field: Field, records: list[Any], untyped: bool) -> list[Any]:
    try:
        values = [record[field.spec] for record in records]
    except KeyError:
        values = list(map(field.get, records))
    if len(values) == 1 and isinstance(values[0], LongText):
        raise BadRecord(f'its "{field.spec}" is too long to keep beside the tokens. Remove it from {field.role}.')
    return list(map(_typed, values)) if untyped and not field.is_pattern else values


def _is_mostly_text(field: Field, records: list[Any]) -> bool:
    cells = [_typed(field.get(record)) for record in records if not field.is_pattern and field.present(record)]
    return 2 * sum(isinstance(cell, str) for cell in cells) > sum(cell is not None for cell in cells)


def _typed(cell: Any) -> Any:
    """A table's cell as JSON would have had it."""
    if not isinstance(cell, str):
        return cell
    if found := _NUMBER.fullmatch(cell.strip()):
        if not found[1]:
            return int(cell)
        return float(cell) if math.isfinite(float(cell)) else cell
    return _WORDS.get(cell.strip().lower(), cell)


def _of_documents(field: Field, values: list[Any]) -> KeptValues:
    try:
        return KeptValues.of_documents(values)
    except (TypeError, UnicodeEncodeError) as error:
        raise BadRecord(f'the "{field.spec}" field cannot be kept: {error}. Convert it with a map.') from None


def _for_tokens(field: Field, per: str, value: Any, size: int | GivenIds) -> Array:
    """A row for each token. Under `per: target`, value i belongs to token i + 1, and the first token gets zeros.

    Where the record has ids of its own, the values go with those. A token that no value is about gets zeros.
    """
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise BadRecord(f'the "{field.spec}" field is no list of numbers, or of lists of one length. Mend the record.')
    tokens = size.count if isinstance(size, GivenIds) else size
    if len(array) not in ((tokens,) if per == "token" else (tokens - 1, tokens)):
        has = f"the document has {tokens:,} tokens, with any BOS and EOS"
        if isinstance(size, GivenIds):
            has = f"the record has {tokens:,} ids"
        raise BadRecord(
            f'the "{field.spec}" field has {len(array):,} values, and {has}. per: token takes one value for each of '
            f"these. per: target takes {tokens - 1:,}, of which the first is about the second token, as a model's "
            "first output is."
        )
    zeros = np.zeros((1, *array.shape[1:]), array.dtype)
    if per == "target":
        array = np.concatenate([zeros, array])
    if not isinstance(size, GivenIds):
        return array[:tokens]
    rows = np.concatenate([array, zeros])[size.places]
    if size.ends_with_added and per == "token":
        rows[-1] = 0
    return rows
