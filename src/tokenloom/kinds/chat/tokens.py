"""Tokenizes samples whole, and maps their trained characters to tokens. A token is trained if any of its text is."""

import itertools

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.kinds.chat.samples import Sample
from tokenloom.kinds.chat.template import ESCAPE
from tokenloom.kinds.token_losses import any_of
from tokenloom.tokenizer import Definition, load

Runs = list[tuple[int, int]]


class SampleTokenizer:
    def __init__(self, definition: Definition, bos_id: int | None, eos_id: int | None, example: str) -> None:
        """BOS and EOS are added to a sample that lacks them. `example` is a text like the samples."""
        tokenizer = load(definition)
        self._definition, self._bos_id, self._eos_id = definition, bos_id, eos_id
        self._controls = any_of(list(tokenizer.control_tokens))
        self._sizes = tokenizer.token_bytes().astype(np.int64)
        for token, number in tokenizer.control_tokens.items():
            self._sizes[number] = len(token.encode())
        # Where tokens do not add up to their text as a rule, a total that happens to be right proves nothing.
        self._adds_up = int(self._sizes[tokenizer.encode(example, True)].sum()) == len(example.encode())

    def __call__(self, samples: list[Sample]) -> list[tuple[Array, Runs]]:
        """The ids of each sample, and its trained runs of them."""
        plain = [self._adds_up and ESCAPE not in sample.text for sample in samples]
        texts = [sample.text if flag else "" for sample, flag in zip(samples, plain, strict=True)]
        ids, offsets = load(self._definition).encode_batch(texts, True)
        edges = bounds(self._sizes[ids])
        bases, places = edges[offsets].tolist(), list[int]()
        for number, sample in enumerate(samples):
            *inside, size = _in_bytes(sample.text, [*itertools.chain(*sample.spans), len(sample.text)])
            plain[number] &= size == bases[number + 1] - bases[number]
            places += [bases[number] + place for place in inside]
        starts = iter((np.searchsorted(edges, places[::2], "right") - 1).tolist())
        stops = iter(np.searchsorted(edges, places[1::2], "left").tolist())
        result = []
        for sample, flag, (first, end) in zip(samples, plain, itertools.pairwise(offsets.tolist()), strict=True):
            runs = [(next(starts) - first, next(stops) - first) for _ in sample.spans]
            result.append(self._framed(sample, *((ids[first:end], runs) if flag else self._by_offsets(sample))))
        return result

    def trained_bytes(self, sample: Sample) -> int:
        """Of the text that is trained. A control token stands for none."""
        text = self._controls.sub("", ESCAPE.join([sample.text[start:stop] for start, stop in sample.spans]))
        return len(text.replace(ESCAPE, "").encode())

    def _by_offsets(self, sample: Sample) -> tuple[Array, Runs]:
        tokenizer, text = load(self._definition), sample.text
        offsets: Ints
        if ESCAPE in text:
            ids, offsets = tokenizer.encode_parts([part.replace(ESCAPE, "") for part in self._controls.split(text)])
        else:
            ids, offsets = tokenizer.encode_offsets(text, True)
        spans = [[edge - text.count(ESCAPE, 0, edge) for edge in span] for span in sample.spans]
        begins, ends = np.maximum.accumulate(offsets).T
        # A token of no width, such as a space that the tokenizer adds, goes with the text after it.
        ends = np.maximum(ends, begins + 1)
        return ids, [(int(np.searchsorted(ends, a, "right")), int(np.searchsorted(begins, b))) for a, b in spans]

    def _framed(self, sample: Sample, ids: Array, found: Runs) -> tuple[Array, Runs]:
        found = [run for run, (start, stop) in zip(found, sample.spans, strict=True) if start < stop]
        if self._eos_id is not None and not (len(ids) and ids[-1] == self._eos_id):
            found += [(len(ids), len(ids) + 1)] * sample.trains_end
            ids = np.append(ids, np.uint32(self._eos_id))
        shift = self._bos_id is not None and not (len(ids) and ids[0] == self._bos_id)
        if shift:
            ids = np.append(np.uint32(self._bos_id or 0), ids)
        runs: Runs = []
        for start, stop in found:
            start, stop = max(1, start + shift), stop + shift  # nothing predicts the first token
            if runs and start <= runs[-1][1]:
                runs[-1] = runs[-1][0], max(stop, runs[-1][1])
            elif start < stop:
                runs.append((start, stop))
        return ids, runs


def _in_bytes(text: str, places: list[int]) -> list[int]:
    """Rising character offsets as UTF-8 offsets."""
    if text.isascii():
        return places
    return list(itertools.accumulate(len(text[a:b].encode()) for a, b in itertools.pairwise([0, *places])))
