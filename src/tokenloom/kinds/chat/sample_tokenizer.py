"""Tokenizes samples whole, and maps their trained characters to tokens. A token is trained if any of its text is."""

import itertools
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.kinds.chat.renderer import Sample
from tokenloom.kinds.chat.template import ESCAPE
from tokenloom.kinds.chat.weights import Weighted, weighted_runs
from tokenloom.kinds.token_checks import any_of
from tokenloom.tokenizer import Definition, load

Runs = list[tuple[int, int]]


class Tokenized(NamedTuple):
    """A sample as tokens."""

    ids: Array
    runs: Runs
    """Those that are trained."""
    weighted: list[Weighted]
    """The parts of those runs whose weight is not 1."""
    own: Runs
    """Those that spell the sample's `own` characters. They rise, and none is empty."""


class SampleTokenizer:
    """Turns samples into ids and runs of trained tokens.

    Where the tokens' bytes add up to the text, their sizes give each token's offset. Other samples take the tokenizer's
    own offsets, which is slower.
    """

    def __init__(self, definition: Definition, bos_id: int | None, eos_id: int | None, example: str) -> None:
        """BOS and EOS are added to a sample that lacks them. `example` is a text like the samples."""
        tokenizer = load(definition)
        self._definition = definition
        self._bos_id = bos_id
        self._eos_id = eos_id
        self._controls = any_of(list(tokenizer.control_tokens))
        self._sizes = tokenizer.token_bytes().astype(np.int64)
        for token, number in tokenizer.control_tokens.items():
            self._sizes[number] = len(token.encode())
        # Where tokens do not add up to their text as a rule, a total that happens to be right proves nothing.
        self._adds_up = int(self._sizes[tokenizer.encode(example, True)].sum()) == len(example.encode())
        self._adds_up &= tokenizer.sizes_give_offsets

    def __call__(self, samples: list[Sample]) -> list[Tokenized]:
        # 1. Tokenize, in one batch, the samples whose offsets may follow from the tokens' sizes.
        by_sizes = [self._adds_up and ESCAPE not in sample.text for sample in samples]
        texts = [sample.text if flag else "" for sample, flag in zip(samples, by_sizes, strict=True)]
        ids, offsets = load(self._definition).encode_batch(texts, True)
        # 2. Turn each span's edges into byte offsets in the batch, and check that the sample's sizes do add up.
        edges = bounds(self._sizes[ids])
        bases = edges[offsets].tolist()
        places = list[int]()
        for number, sample in enumerate(samples):
            *inside, size = _byte_offsets(sample.text, [*itertools.chain(*sample.spans, *sample.own), len(sample.text)])
            by_sizes[number] &= size == bases[number + 1] - bases[number]
            places += [bases[number] + place for place in inside]
        # 3. Find the tokens at those offsets.
        starts = iter((np.searchsorted(edges, places[::2], "right") - 1).tolist())
        stops = iter(np.searchsorted(edges, places[1::2], "left").tolist())
        # 4. Tokenize the other samples one by one, and add BOS and EOS to all.
        result = []
        for sample, flag, (first, end) in zip(samples, by_sizes, itertools.pairwise(offsets.tolist()), strict=True):
            runs = [(next(starts) - first, next(stops) - first) for _ in (*sample.spans, *sample.own)]
            if flag:
                result.append(self._add_bos_and_eos(sample, ids[first:end], runs))
            else:
                result.append(self._add_bos_and_eos(sample, *self._tokenize_with_offsets(sample)))
        return result

    def trained_bytes(self, sample: Sample) -> int:
        """The UTF-8 size of the sample's trained text, without its control tokens."""
        text = self._controls.sub("", ESCAPE.join([sample.text[start:stop] for start, stop in sample.spans]))
        return utf8_size(text.replace(ESCAPE, ""))

    def _tokenize_with_offsets(self, sample: Sample) -> tuple[Array, Runs]:
        """The ids and the runs of one sample, from the character offsets that the tokenizer gives."""
        tokenizer = load(self._definition)
        text = sample.text
        offsets: Ints
        if ESCAPE in text:
            ids, offsets = tokenizer.encode_parts([part.replace(ESCAPE, "") for part in self._controls.split(text)])
        else:
            ids, offsets = tokenizer.encode_offsets(text, True)
        spans = [[edge - text.count(ESCAPE, 0, edge) for edge in span] for span in (*sample.spans, *sample.own)]
        begins, ends = np.maximum.accumulate(offsets).T
        # A token of no width, such as a space that the tokenizer adds, goes with the text after it.
        ends = np.maximum(ends, begins + 1)
        return ids, [(int(np.searchsorted(ends, a, "right")), int(np.searchsorted(begins, b))) for a, b in spans]

    def _add_bos_and_eos(self, sample: Sample, ids: Array, found: Runs) -> Tokenized:
        """Adds BOS and EOS where they are missing, and merges the runs that touch.

        `found` has a run for each of the sample's `spans`, and then for each of its `own`.
        """
        said = [run for run, (start, stop) in zip(found[len(sample.spans) :], sample.own, strict=True) if start < stop]
        found = [run for run, (start, stop) in zip(found, sample.spans, strict=False) if start < stop]
        if self._eos_id is not None and not (len(ids) and ids[-1] == self._eos_id):
            if sample.trains_end:
                found.append((len(ids), len(ids) + 1))
            ids = np.append(ids, np.uint32(self._eos_id))
        shift = self._bos_id is not None and not (len(ids) and ids[0] == self._bos_id)
        if shift:
            ids = np.append(np.uint32(self._bos_id or 0), ids)
        weighted = []
        if sample.weights is not None:  # the last is left over unless an EOS is trained
            pairs = zip(found, sample.weights, strict=False)
            weighted = weighted_runs([(start + shift, stop + shift, weight) for (start, stop), weight in pairs])
        runs: Runs = []
        for start, stop in found:
            start = max(1, start + shift)  # nothing predicts the first token
            stop += shift
            if runs and start <= runs[-1][1]:
                runs[-1] = runs[-1][0], max(stop, runs[-1][1])
            elif start < stop:
                runs.append((start, stop))
        own: Runs = []
        for start, stop in said:
            start = max(start + shift, own[-1][1] if own else 0)  # two spans may share a token
            if start < stop + shift:
                own.append((start, stop + shift))
        return Tokenized(ids, runs, weighted, own)


def utf8_size(text: str) -> int:
    """Raises UnicodeEncodeError for a text with a surrogate."""
    return len(text) if text.isascii() else len(text.encode())


def _byte_offsets(text: str, places: list[int]) -> list[int]:
    """Character offsets as UTF-8 offsets."""
    if text.isascii():
        return places
    rising = sorted(set(places))
    sizes = (len(text[a:b].encode()) for a, b in itertools.pairwise([0, *rising]))
    offsets = dict(zip(rising, itertools.accumulate(sizes), strict=True))
    return [offsets[place] for place in places]
