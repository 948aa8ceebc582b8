"""A faster form, for fastokens, of tokenizers that set each numeral apart before splitting as GPT-2 does (SmolLM2).

fastokens has a quick scanner for GPT-2's pattern alone, and is ten times as slow with a Digits step before it. Added
tokens cut a text exactly as that step does, so each numeral becomes one. A numeral such as "½" may take several ids:
it gets a stand-in past the vocabulary, which is replaced afterwards.
"""

import itertools
from typing import Any

import numpy as np

from tokenloom.arrays import Array, bounds, expand
from tokenloom.tokenizer.base import flatten
from tokenloom.tokenizer.pipeline import AddedToken, Pipeline


class NumeralEngine:
    """A fastokens tokenizer in which numerals are added tokens. It has the one method that `FastEngine` calls."""

    @staticmethod
    def suits(pipeline: Pipeline) -> bool:
        """Whether it can run a pipeline that the guards allow. No normalizer or added token may touch a numeral."""
        return (
            pipeline.pre_tokenizers[0]["type"] == "Digits"
            and not pipeline.normalizers
            and all(digit in pipeline.vocab for digit in "0123456789")
            and not any(map(str.isnumeric, "".join(token.content for token in pipeline.added)))
        )

    def __init__(self, fastokens: Any, pipeline: Pipeline, vocab_size: int) -> None:
        numerals = _other_numerals()
        added = [
            *pipeline.added,
            *(AddedToken(pipeline.vocab[digit], digit) for digit in "0123456789"),
            *itertools.starmap(AddedToken, enumerate(numerals, vocab_size)),
        ]
        content = pipeline.to_json(added_tokens=added, pre_tokenizer=pipeline.pre_tokenizers[-1], decoder=None)
        self._engine = fastokens.Tokenizer.from_json_str(content.decode())
        self._first_stand_in = vocab_size
        self._ids, self._offsets = flatten([self._engine.encode_ordinary(numeral).ids for numeral in numerals])

    def encode_batch_flat(self, texts: list[str], split_special_tokens: bool) -> tuple[Array, Array]:
        buffers = self._engine.encode_batch_flat(texts, split_special_tokens=split_special_tokens)
        ids = np.frombuffer(buffers[0], "<u4")
        offsets = np.frombuffer(buffers[1], "<i8")
        places = np.flatnonzero(ids >= self._first_stand_in)
        if not len(places):
            return ids, offsets
        # Replace each stand-in by its numeral's ids, and shift the later offsets by the ids that this adds.
        numerals = ids[places] - self._first_stand_in
        sizes = np.diff(self._offsets)[numerals]
        run, within = expand(sizes)
        spelled = self._ids[self._offsets[numerals][run] + within]
        result = np.insert(np.delete(ids, places), places[run] - run, spelled)
        return result, offsets + bounds(sizes - 1)[np.searchsorted(places, offsets)]


def _other_numerals() -> list[str]:
    """The reference's numerals beyond ASCII, all in the first two planes. Its Unicode may be newer than Python's."""
    import tokenizers

    characters = map(chr, itertools.chain(range(0x80, 0xD800), range(0xF900, 0x20000)))
    text = "x".join(itertools.filterfalse(str.isalpha, characters))
    pieces = tokenizers.PreTokenizedString(f"x{text}x")
    tokenizers.pre_tokenizers.Digits(individual_digits=True).pre_tokenize(pieces)
    return [piece for piece, *_ in pieces.get_splits(offset_type="byte") if "x" not in piece]
