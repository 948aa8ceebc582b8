"""Records of text, held as a list for each field. To make a dict of each record costs more than to parse it."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Ints


class Column:
    """The values of one field, as valid UTF-8. Their texts and sizes are worked out when needed, unless given."""

    def __init__(self, utf8: list[bytes], texts: list[str] | None = None, sizes: Ints | None = None) -> None:
        self.utf8 = utf8
        self._texts = texts
        self._sizes = sizes

    @classmethod
    def checked(cls, values: list[bytes]) -> "Column":
        """Raises UnicodeDecodeError."""
        return cls(values, list(map(bytes.decode, values)))

    @property
    def texts(self) -> list[str]:
        if self._texts is None:
            self._texts = list(map(bytes.decode, self.utf8))
        return self._texts

    @property
    def sizes(self) -> Ints:
        """In bytes."""
        if self._sizes is None:
            self._sizes = np.fromiter(map(len, self.utf8), np.int64, len(self.utf8))
        return self._sizes


class Columns(Sequence[dict[str, str]]):
    """Records that all have the same fields. Each access makes a new dict, and a slice is a list of them."""

    def __init__(self, by_name: dict[str, Column]) -> None:
        self.by_name = by_name

    def __len__(self) -> int:
        return len(next(iter(self.by_name.values())).utf8)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(Columns({name: Column(column.utf8[index]) for name, column in self.by_name.items()}))
        return {name: column.texts[index] for name, column in self.by_name.items()}

    def __iter__(self) -> Iterator[dict[str, str]]:
        if len(self.by_name) == 1:
            ((name, column),) = self.by_name.items()
            return ({name: text} for text in column.texts)
        rows = zip(*(column.texts for column in self.by_name.values()), strict=True)
        return map(dict, map(zip, itertools.repeat(list(self.by_name)), rows))


def field_names(records: Sequence[Any]) -> set[Any]:
    """The fields that any of the records has."""
    return set(records.by_name) if isinstance(records, Columns) and records else set().union(*records)


def column_of(records: Sequence[Any], name: str) -> Column | None:
    """None unless each record has well-formed text under exactly this name."""
    if isinstance(records, Columns):
        return records.by_name.get(name)
    try:
        texts = list(map(operator.itemgetter(name), records))
        return Column(list(map(str.encode, texts)), texts) if set(map(type, texts)) == {str} else None
    except (KeyError, UnicodeEncodeError):
        return None
