"""Finds where a conversation may be cut for `overflow: turns`: after each whole answer that is trained.

The loss mask cannot tell: a block of weight 0 breaks an answer into several runs, and `loss: all` makes one of many.
"""

from dataclasses import replace

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.kinds.chat.renderer import Sample
from tokenloom.kinds.chat.sample_tokenizer import SampleTokenizer
from tokenloom.store.columns import ANSWER_COUNTS, ANSWER_ENDS, Column
from tokenloom.store.shard import Encoded

_COLUMNS = (Column(ANSWER_COUNTS), Column(ANSWER_ENDS, "list", (ANSWER_COUNTS, 0)))


def with_answer_ends(encoded: Encoded, samples: list[Sample], tokenize: SampleTokenizer) -> Encoded:
    """Adds the columns that say where each document's answers end. `samples` has the one of each document."""
    assert encoded.runs is not None
    # 1. As a rule, the trained runs are the answers. Other samples are tokenized again, with just their answers marked.
    others = {
        number: Sample(sample.text, sample.answers, sample.ends_with_answer)
        for number, sample in enumerate(samples)
        if (sample.spans, sample.trains_end) != (sample.answers, sample.ends_with_answer)
    }
    marked = dict(zip(others, tokenize(list(others.values())).runs.listed(len(others)), strict=True))
    # 2. An answer ends where its run does.
    starts = np.cumsum(encoded.lengths) - encoded.lengths
    stops = np.split(encoded.runs[:, 1], np.searchsorted(encoded.runs[:, 0], starts[1:]))
    ends: list[Ints] = [
        np.array([stop for _, stop in marked[number]], np.int64) if number in marked else stops[number] - start
        for number, start in enumerate(starts)
    ]
    arrays = {
        ANSWER_COUNTS: np.array([len(own) for own in ends], np.int64).reshape(-1, 1),
        ANSWER_ENDS: np.concatenate([np.zeros(0, np.int64), *ends]),
    }
    return replace(encoded, extras=encoded.extras | arrays, columns=(*encoded.columns, *_COLUMNS))
