"""Refuses the weights of records in the kinds that do not apply them, so that none is ignored in silence."""

from collections.abc import Callable, Collection
from typing import Any

from tokenloom.errors import BadFile
from tokenloom.kinds.chat.weights import read_weight
from tokenloom.kinds.field_names import RECORD_WEIGHT
from tokenloom.kinds.unused_fields import quoted
from tokenloom.read.names import squashed

_NAMES = frozenset(map(squashed, RECORD_WEIGHT))


def refuse_weights(records: list[Any], kind: str, taken: Collection[str], ignoring: Callable[[int], str]) -> None:
    """Raises BadFile at the first record with a weight other than 1. What is no number from 0 is no weight.

    `taken` are the squashed names that the recipe uses. `ignoring` gives, for a record's number, the `fields` line
    that reads it as it is read now.
    """
    names = sorted(name for name in set().union(*records) if squashed(name) in _NAMES and squashed(name) not in taken)
    for number, record in enumerate(records if names else ()):
        for name in names:
            if (weight := read_weight(name, record.get(name), is_named=False)) not in (None, 1):
                raise BadFile(
                    f"its {quoted([name])} is {weight:g}, and kind: {kind} applies no weights, so all records would "
                    f'count the same. To leave out those of weight 0, set where: {{{name}: {{"!=": 0}}}}. To have it '
                    f"in the batch for a loss of your own, set keep: [{name}]. To ignore it, set {ignoring(number)}.",
                    number,
                )
