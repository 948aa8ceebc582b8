"""Runs a tokenizer.json on the `tokenizers` package, which is the reference for its ids."""

import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import bounds
from tokenloom.errors import TokenloomError
from tokenloom.tokenizer.base import Encoded, flatten, refuse_surrogates
from tokenloom.tokenizer.cuts import Cuts, encode_in_pieces
from tokenloom.tokenizer.pipeline import Pipeline

_SCORED_PIECE = msgspec.json.Decoder(tuple[str, msgspec.Raw])
# Up to this much text, encoding on the calling thread is quicker than waking the package's thread pool.
_FEW_TEXTS = 4
_FEW_CHARACTERS = 1000
# The package holds up to 400 bytes for each character of a call.
_CHARACTERS_AT_ONCE = 1 << 16


class ReferenceEngine:
    """Encodes with `tokenizers` in bounded memory. `find_cuts` is called only when a long text has to be divided."""

    def __init__(self, name: str, pipeline: Pipeline, find_cuts: Callable[[], Cuts | None]) -> None:
        self._name = name
        self._pipeline = pipeline
        self._find_cuts = find_cuts
        self._backends: dict[bool, Any] = {}
        self._building = threading.Lock()

    def backend(self, parse_special: bool) -> Any:
        """The `tokenizers.Tokenizer` for this mode. Each mode has its own, since threads would share a switch."""
        if parse_special not in self._backends:
            with self._building:
                if parse_special not in self._backends:
                    pipeline = self._pipeline
                    backend = self.build(pipeline.to_json() if parse_special else without_controls(pipeline))
                    backend.encode_special_tokens = not parse_special
                    self._backends[parse_special] = backend
        return self._backends[parse_special]

    def build(self, content: bytes) -> Any:
        """A `tokenizers.Tokenizer` from the content of a tokenizer.json."""
        import tokenizers

        try:
            return tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # tokenizers raises nothing narrower
            raise invalid_file(self._name, error) from error

    def encode_batch(self, texts: list[str], parse_special: bool) -> Encoded:
        """Encodes each long text in pieces, and the others together."""
        encode = partial(self._encode_in_groups, parse_special=parse_special)
        if max(map(len, texts), default=0) <= _CHARACTERS_AT_ONCE:
            return encode(texts)
        refuse_surrogates(texts)
        results = []
        for is_long, run in itertools.groupby(texts, lambda text: len(text) > _CHARACTERS_AT_ONCE):
            if is_long:
                rows = [np.concatenate(list(encode_in_pieces([text], self._find_cuts(), encode))) for text in run]
                results += [(row, bounds([len(row)])) for row in rows]
            else:
                results.append(encode(list(run)))
        return _joined(results)

    def _encode_in_groups(self, texts: list[str], parse_special: bool) -> Encoded:
        if sum(map(len, texts)) <= _CHARACTERS_AT_ONCE:
            return self._encode_at_once(texts, parse_special)
        groups = bounds(list(map(len, texts)))[:-1] // _CHARACTERS_AT_ONCE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(texts)]
        return _joined([self._encode_at_once(texts[a:b], parse_special) for a, b in itertools.pairwise(edges)])

    def _encode_at_once(self, texts: list[str], parse_special: bool) -> Encoded:
        backend = self.backend(parse_special)
        try:
            if len(texts) <= _FEW_TEXTS and sum(map(len, texts)) <= _FEW_CHARACTERS:
                encodings = [backend.encode(text, add_special_tokens=False) for text in texts]
            else:
                encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError:
            refuse_surrogates(texts)
            raise
        return flatten([encoding.ids for encoding in encodings])


def invalid_file(name: str, error: Exception) -> TokenloomError:
    cause = f"no {error}" if isinstance(error, KeyError) else error
    return TokenloomError(f'The tokenizer "{name}" is not a valid tokenizer.json ({cause}). Fetch or save it again.')


def _joined(results: list[Encoded]) -> Encoded:
    sizes = np.concatenate([np.diff(offsets) for _, offsets in results])
    return np.concatenate([ids for ids, _ in results]), bounds(sizes)


def hidden_name(token: str) -> str:
    """A name for a control token that no real text holds."""
    return f"\uffff {token} \uffff"


def without_controls(pipeline: Pipeline, rename: bool = False) -> bytes:
    """The tokenizer.json for text in which control strings stay text.

    A Unigram model has `</s>` among its own pieces, and finds it in a text even with added tokens turned off. Such
    pieces get a name that no text has, and keep their place and score. `rename` does so for every model.
    """
    hidden = {t.content: hidden_name(t.content) for t in pipeline.added if t.special}
    added = [msgspec.structs.replace(t, content=hidden.get(t.content, t.content)) for t in pipeline.added]
    if pipeline.model["type"] != "Unigram":
        return pipeline.to_json(added_tokens=added if rename else pipeline.added)
    # Entry by entry, since the 250,000 of XLM-R take 80 MB as objects.
    vocab = msgspec.json.decode(pipeline.raw_model["vocab"], type=list[msgspec.Raw])
    for index, (piece, score) in enumerate(map(_SCORED_PIECE.decode, vocab)):
        if piece in hidden:
            vocab[index] = msgspec.Raw(msgspec.json.encode((hidden[piece], score)))
    return pipeline.to_json(model={**pipeline.model, "vocab": vocab}, added_tokens=added)
