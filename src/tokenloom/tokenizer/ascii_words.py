"""Encodes words of plain ASCII without the reference, which takes 10 µs for a word that is new. It imports numba.

A byte is plain if the normalizer turns it into one visible byte, no pre-tokenizer splits at it, and no added token
starts with it. A word of such bytes reaches the model whole, so only the model has to be run.
"""

import string
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.tokenizer import ascii_kernels
from tokenloom.tokenizer.base import Encoded
from tokenloom.tokenizer.pipeline import Pipeline

EncodeWords = Callable[[Array, Ints], Encoded]
"""Takes bytes and the spans of words in them. A word that gets no ids is left to the reference."""

_ALPHANUMERIC = set(string.ascii_letters + string.digits)
_VISIBLE = _ALPHANUMERIC | set(string.punctuation)
_UNKNOWN_PENALTY = 10.0
_SCORED_PIECE = msgspec.json.Decoder(tuple[str, float])


class _UnigramModel(msgspec.Struct):
    vocab: list[msgspec.Raw]


class _UnigramFile(msgspec.Struct):
    model: _UnigramModel


def for_pipeline(pipeline: Pipeline, backend: Any) -> EncodeWords | None:
    """None if the reference must encode all words. The pipeline has `WordRules`; `backend` is its reference."""
    if any("String" in step.get("pattern", ()) for step in pipeline.normalizers):  # it looks at several bytes
        return None
    if any(token.content.startswith("▁") for token in pipeline.added):  # as a piece, it could take a word's mark
        return None
    if pipeline.model["type"] == "WordPiece":
        return _wordpiece(pipeline, backend)
    return _unigram(pipeline, backend) if pipeline.model["type"] == "Unigram" else None


def _wordpiece(pipeline: Pipeline, backend: Any) -> EncodeWords | None:
    if any(step["type"] in ("Metaspace", "Digits") for step in pipeline.pre_tokenizers):
        return None
    plain = _plain_bytes(pipeline, backend, _ALPHANUMERIC)
    trie = _trie({piece: index for piece, index in pipeline.vocab.items() if piece and piece.isascii()})
    prefix = np.frombuffer(backend.model.continuing_subword_prefix.encode(), np.uint8)
    longest = min(backend.model.max_input_chars_per_word, ascii_kernels.LONGEST_WORD)

    def encode(data: Array, spans: Ints) -> Encoded:
        ids = _room_for_ids(spans)
        edges = ascii_kernels.longest_pieces(data, spans, plain, trie, prefix, longest, ids)
        return ids[: edges[-1]], edges

    return encode


def _unigram(pipeline: Pipeline, backend: Any) -> EncodeWords | None:
    *before, last = pipeline.pre_tokenizers
    if last["type"] != "Metaspace" or last["replacement"] != "▁" or "▁" not in pipeline.vocab:
        return None
    spaced = not before
    adds_mark = last.get("prepend_scheme", "always") == "always" and last.get("add_prefix_space") is not False
    if not spaced and not (before == [{"type": "WhitespaceSplit"}] and adds_mark):
        return None
    pieces, scores = _ascii_pieces(backend)
    unk_id: Any = pipeline.model.get("unk_id")
    # The reference fuses unknowns, also where a text spells the unknown token's name, so that name is not plain.
    name = "" if unk_id is None else backend.model.id_to_token(unk_id).lstrip("▁")
    fused = -1
    if name and not pipeline.model.get("byte_fallback"):
        # A character that is in no piece can only be unknown. It becomes a piece with the score that unknowns get.
        fused = unk_id
        pieces |= dict.fromkeys(_VISIBLE - set("".join(pieces)), fused)
        scores[fused] = scores.min() - _UNKNOWN_PENALTY
    plain = _plain_bytes(pipeline, backend, (_VISIBLE & pieces.keys()) - set(name[:1]))
    trie = _trie(pieces)

    def encode(data: Array, spans: Ints) -> Encoded:
        ids = _room_for_ids(spans)
        edges = ascii_kernels.best_pieces(data, spans, plain, trie, scores, fused, spaced, ids)
        return ids[: edges[-1]], edges

    return encode


def _plain_bytes(pipeline: Pipeline, backend: Any, allowed: set[str]) -> Array:
    """For each byte, the one of `allowed` that the normalizer makes of it, or 0 if it is not plain."""
    normalize = backend.normalizer.normalize_str if pipeline.normalizers else str
    starts = {token.content[0] for token in pipeline.added}
    starts |= {normalize(token.content)[:1] for token in pipeline.added if token.normalized}
    plain = np.zeros(256, np.uint8)
    for character in _VISIBLE - starts:
        if (normalized := normalize(character)) in allowed - starts:
            plain[ord(character)] = ord(normalized)
    return plain


def _ascii_pieces(backend: Any) -> tuple[dict[str, int], Array]:
    """A Unigram model's ASCII pieces, with each mark as a space, and the score of each id.

    The scores are those that the reference holds. Its parser can be off in the last bit, which decides ties.
    """
    # Entry by entry, since the 250,000 of XLM-R take 80 MB as objects.
    entries = msgspec.json.decode(backend.to_str().encode(), type=_UnigramFile).model.vocab
    pieces = {}
    scores = np.empty(len(entries))
    for index, (piece, score) in enumerate(map(_SCORED_PIECE.decode, entries)):
        scores[index] = score
        spelled = piece.replace("▁", " ")
        if piece and " " not in piece and spelled.isascii():
            pieces[spelled] = index
    return pieces, scores


def _trie(pieces: dict[str, int]) -> Ints:
    data = np.frombuffer("".join(pieces).encode(), np.uint8)
    trie = np.full((1 << (len(data) * 5 // 4).bit_length(), 2), -1, np.int64)
    ascii_kernels.fill_trie(data, bounds(list(map(len, pieces))), np.array(list(pieces.values()), np.int64), trie)
    return trie


def _room_for_ids(spans: Ints) -> Array:
    return np.empty(int(np.sum(spans[:, 1] - spans[:, 0] + 1)), np.uint32)
