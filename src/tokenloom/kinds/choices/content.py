"""The text of rows of choices: the state's from their tokens, and the rest from the shard's strings."""

import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.kinds.choices import stored
from tokenloom.kinds.content import Content
from tokenloom.store.shard import Shard

MOST_OWN_CHOICES = 10
"""A longer list of choices is taken to be a set of labels that all rows share."""


def content(shard: Shard, shared: bool) -> Content:
    """A row's state, question, choices and label. Of a long list of choices, only the answer unless `shared`."""
    table = shard.checked("rows")
    choices = shard.checked("choices")
    edges = bounds(table[:, stored.CHOICES])
    texts = {stored.string_key(text): text for _, text in stored.strings(shard)}

    def text_of(row: int) -> str:
        facts = table[row].tolist()
        keys = choices[edges[row] : edges[row + 1]].tolist()
        if not shared and len(keys) > MOST_OWN_CHOICES:
            keys = [keys[facts[stored.ANSWER]]] if facts[stored.ANSWER] >= 0 else []
        if facts[stored.LABEL_KEY]:
            keys.append(facts[stored.LABEL_KEY])
        return "\n".join(texts[key] for key in [facts[stored.QUESTION_KEY], *keys])

    def strings(rows: Ints) -> list[str]:
        return list(map(text_of, rows.tolist()))

    lengths = [shard.checked(f"length_{part}") for part in stored.text_parts(shard)]
    return Content.of_parts(shard.checked("offsets"), np.array(lengths, np.int64).reshape(-1, len(table)).T, strings)
