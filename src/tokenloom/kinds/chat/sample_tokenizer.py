"""Tokenizes samples whole, and maps their trained characters to tokens. A token is trained if any of its text is."""

import itertools
from dataclasses import dataclass

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.kinds.chat.messages import Span
from tokenloom.kinds.chat.renderer import Sample
from tokenloom.kinds.chat.template import ESCAPE
from tokenloom.kinds.chat.weights import Weighted, weighted_runs
from tokenloom.kinds.token_checks import any_of
from tokenloom.tokenizer import Definition, load


@dataclass(frozen=True)
class Runs:
    """Spans of characters or of tokens, for many samples. Each counts from the start of its own sample."""

    spans: Ints
    """A row of (start, stop) for each."""
    owners: Ints
    """The number of each one's sample. They rise."""

    @classmethod
    def of(cls, samples: list[list[Span]]) -> "Runs":
        edges = itertools.chain.from_iterable(itertools.chain.from_iterable(samples))
        owners = np.repeat(np.arange(len(samples)), list(map(len, samples)))
        return cls(np.fromiter(edges, np.int64).reshape(-1, 2), owners)

    def where(self, kept: Array) -> "Runs":
        return Runs(self.spans[kept], self.owners[kept])

    def not_empty(self) -> "Runs":
        return self.where(self.spans[:, 0] < self.spans[:, 1])

    def moved(self, shifts: Ints) -> "Runs":
        """Adds each sample's shift to its spans."""
        return Runs(self.spans + shifts[self.owners, None], self.owners)

    def rows_of(self, sample: int) -> slice:
        return slice(*np.searchsorted(self.owners, [sample, sample + 1]))

    def listed(self, samples: int) -> list[list[Span]]:
        """The spans of each of this many samples."""
        spans = list(zip(*self.spans.T.tolist(), strict=True))
        edges = np.searchsorted(self.owners, np.arange(samples + 1)).tolist()
        return [spans[first:end] for first, end in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Tokenized:
    """Samples as tokens."""

    ids: Array
    offsets: Ints
    """Sample n has ids[offsets[n]:offsets[n + 1]]."""
    runs: Runs
    """The tokens that are trained."""
    weighted: dict[int, list[Weighted]]
    """By the number of a sample, the parts of its runs whose weight is not 1."""
    own: Runs
    """The tokens that spell the samples' `own` characters. They rise, and none is empty."""

    def where(self, kept: Array) -> "Tokenized":
        """Only the flagged samples."""
        sizes = np.diff(self.offsets)
        numbers = bounds(kept)
        runs, own = (Runs(each.spans, numbers[each.owners]).where(kept[each.owners]) for each in (self.runs, self.own))
        weighted = {int(numbers[sample]): parts for sample, parts in self.weighted.items() if kept[sample]}
        return Tokenized(self.ids[np.repeat(kept, sizes)], bounds(sizes[kept]), runs, weighted, own)

    def hashes(self, sides: int) -> list[int]:
        """A hash of the ids, runs and weights of each document, which is this many samples in a row."""
        data = self.ids.astype("<u4", copy=False).data
        offsets = self.offsets.tolist()
        digest = xxhash.xxh3_64()
        result = []
        for sample, runs in enumerate(self.runs.listed(len(offsets) - 1)):
            digest.update(data[offsets[sample] : offsets[sample + 1]])
            digest.update(repr(runs).encode())
            if weighted := self.weighted.get(sample):
                digest.update(repr(weighted).encode())
            if sample % sides == sides - 1:
                result.append(digest.intdigest())
                digest.reset()
        return result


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
        self._control_starts = {token[:1] for token in tokenizer.control_tokens}
        self._sizes = tokenizer.token_bytes().astype(np.int64)
        for token, number in tokenizer.control_tokens.items():
            self._sizes[number] = len(token.encode())
        # Where tokens do not add up to their text as a rule, a total that happens to be right proves nothing.
        self.adds_up = int(self._sizes[tokenizer.encode(example, True)].sum()) == len(example.encode())
        self.adds_up &= tokenizer.sizes_give_offsets

    def __call__(self, samples: list[Sample]) -> Tokenized:
        trained = Runs.of([sample.spans for sample in samples])
        own = Runs.of([sample.own for sample in samples]).not_empty()
        ids, offsets, (trained, own) = self._tokenize([sample.text for sample in samples], [trained.not_empty(), own])

        # 1. Add EOS where it is missing, with a run of its own if it is trained. Then add BOS.
        if self._eos_id is not None:
            lacking = _lacking(self._eos_id, ids, offsets, offsets[1:] - 1)
            ends = np.flatnonzero(lacking & np.array([sample.trains_end for sample in samples], bool))
            rows = np.searchsorted(trained.owners, ends, "right")
            added = np.diff(offsets)[ends, None] + np.arange(2)
            trained = Runs(np.insert(trained.spans, rows, added, axis=0), np.insert(trained.owners, rows, ends))
            ids = np.insert(ids, offsets[1:][lacking], self._eos_id)
            offsets = offsets + bounds(lacking)
        if self._bos_id is not None:
            lacking = _lacking(self._bos_id, ids, offsets, offsets[:-1])
            ids = np.insert(ids, offsets[:-1][lacking], self._bos_id)
            offsets = offsets + bounds(lacking)
            trained = trained.moved(lacking)
            own = own.moved(lacking)

        # 2. Carry the weights over. A sample's last is left over unless an EOS is trained.
        weighted = {}
        for number, sample in enumerate(samples):
            if sample.weights is not None:
                pairs = zip(trained.spans[trained.rows_of(number)].tolist(), sample.weights, strict=False)
                weighted[number] = weighted_runs([(start, stop, weight) for (start, stop), weight in pairs])
        return Tokenized(ids, offsets, _merged(trained, offsets), weighted, _disjoint(own, offsets))

    def trained_bytes(self, sample: Sample) -> int:
        """The UTF-8 size of the sample's trained text, without its control tokens."""
        size = 0
        for start, stop in sample.spans:
            text = sample.text[start:stop]
            size += utf8_size(text.replace(ESCAPE, ""))
            # A search for one character is many times as fast as one for the pattern.
            first = len(text)
            for character in self._control_starts:
                if (at := text.find(character, 0, first)) >= 0:
                    first = at
            size -= utf8_size("".join(self._controls.findall(text, first)))
        return size

    def _tokenize(self, texts: list[str], marked: list[Runs]) -> tuple[Array, Ints, list[Runs]]:
        """The ids of the texts, their offsets, and the tokens of these spans of characters."""
        # 1. Tokenize, in one batch, the texts whose offsets may follow from the tokens' sizes.
        by_sizes = np.array([self.adds_up and ESCAPE not in text for text in texts], bool)
        batch = [text if flag else "" for text, flag in zip(texts, by_sizes.tolist(), strict=True)]
        ids, offsets = load(self._definition).encode_batch(batch, True)
        # 2. Check that each one's sizes do add up, and find the tokens at the spans' offsets in bytes.
        edges = bounds(self._sizes.take(ids))
        bases = edges[offsets]
        in_bytes = _ByteOffsets(batch)
        by_sizes &= in_bytes.sizes == np.diff(bases)
        found = []
        for runs in marked:
            starts, stops = in_bytes(runs).moved(bases).spans.T
            tokens = [np.searchsorted(edges, starts, "right") - 1, np.searchsorted(edges, stops, "left")]
            found.append(Runs(np.stack(tokens, axis=1), runs.owners).moved(-offsets))
        if by_sizes.all():
            return ids, offsets, found
        # 3. Tokenize the other texts one by one.
        pieces = np.split(ids, offsets[1:-1])
        for number in np.flatnonzero(~by_sizes).tolist():
            pieces[number], begins, ends = self._tokenize_with_offsets(texts[number])
            for runs, result in zip(marked, found, strict=True):
                rows = runs.rows_of(number)
                starts, stops = _without_escapes(texts[number], runs.spans[rows]).T
                result.spans[rows, 0] = np.searchsorted(ends, starts, "right")
                result.spans[rows, 1] = np.searchsorted(begins, stops)
        return np.concatenate(pieces), bounds(list(map(len, pieces))), found

    def _tokenize_with_offsets(self, text: str) -> tuple[Array, Ints, Ints]:
        """The ids of one text, and where the tokenizer says that each begins and ends in it, escapes aside."""
        tokenizer = load(self._definition)
        offsets: Ints
        if ESCAPE in text:
            ids, offsets = tokenizer.encode_parts([part.replace(ESCAPE, "") for part in self._controls.split(text)])
        else:
            ids, offsets = tokenizer.encode_offsets(text, True)
        begins, ends = np.maximum.accumulate(offsets).T
        # A token of no width, such as a space that the tokenizer adds, goes with the text after it.
        return ids, begins, np.maximum(ends, begins + 1)


def utf8_size(text: str) -> int:
    """Raises UnicodeEncodeError for a text with a surrogate."""
    return len(text) if text.isascii() else len(text.encode())


class _ByteOffsets:
    """Turns offsets in the characters of some texts into offsets in their UTF-8."""

    def __init__(self, texts: list[str]) -> None:
        # Only the texts beyond ASCII are laid end to end. The bytes of theirs that begin no character are `_extra`.
        lengths = np.array(list(map(len, texts)), np.int64)
        self._is_wide = ~np.array(list(map(str.isascii, texts)), bool)
        data = b"".join(map(str.encode, itertools.compress(texts, self._is_wide.tolist())))
        extra = np.flatnonzero(np.frombuffer(data, np.int8) < -64)
        self._characters_before = extra - np.arange(len(extra))
        self._starts = bounds(lengths * self._is_wide)
        self._extra_before = np.searchsorted(self._characters_before, self._starts, "right")
        self.sizes = lengths + np.diff(self._extra_before)

    def __call__(self, runs: Runs) -> Runs:
        extra = np.searchsorted(self._characters_before, runs.moved(self._starts).spans, "right")
        extra -= self._extra_before[runs.owners, None]
        return Runs(runs.spans + np.where(self._is_wide[runs.owners, None], extra, 0), runs.owners)


def _without_escapes(text: str, places: Ints) -> Ints:
    """Where these places lie once the escapes are taken out of the text."""
    escapes = bounds([len(part) + 1 for part in text.split(ESCAPE)])[1:-1] - 1
    return places - np.searchsorted(escapes, places)


def _lacking(token: int, ids: Array, offsets: Ints, places: Ints) -> Array:
    """For each sample, whether it is empty or has another token at its place."""
    lacking = np.diff(offsets) == 0
    lacking[~lacking] = ids[places[~lacking]] != token
    return lacking


def _reached(runs: Runs, offsets: Ints) -> Ints:
    """For each run, the furthest stop of those before it. It is 0 or less for a sample's first."""
    stops = np.maximum.accumulate(runs.moved(offsets).spans[:, 1])
    return np.append(0, stops)[:-1] - offsets[runs.owners]


def _merged(runs: Runs, offsets: Ints) -> Runs:
    """Merges the runs that touch, and leaves out each sample's first token, which nothing predicts."""
    runs = Runs(np.maximum(runs.spans, [1, 0]), runs.owners).not_empty()
    firsts = np.flatnonzero(runs.spans[:, 0] > _reached(runs, offsets))
    stops = np.maximum.reduceat(runs.spans[:, 1], firsts)
    return Runs(np.stack([runs.spans[firsts, 0], stops], axis=1), runs.owners[firsts])


def _disjoint(runs: Runs, offsets: Ints) -> Runs:
    """Gives a token that two runs share to the first."""
    runs = runs.not_empty()
    starts = np.maximum(runs.spans[:, 0], _reached(runs, offsets))
    return Runs(np.stack([starts, runs.spans[:, 1]], axis=1), runs.owners).not_empty()
