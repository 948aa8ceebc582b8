"""The fast engine for SentencePiece-style BPE with byte fallback. Importing it imports numba."""

import itertools
from collections.abc import Mapping

import msgspec
import numpy as np

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.tokenizer import bpe_kernels
from tokenloom.tokenizer.pipeline import AddedToken, Pipeline, Spacing

_CHARACTERS_AT_ONCE = 1 << 20  # bounds the working memory of a call with many texts


class PieceEngine:
    """Runs SentencePiece-style BPE on our own kernels. It has the one method of fastokens that `FastEngine` calls."""

    def __init__(self, pipeline: Pipeline, spacing: Spacing) -> None:
        vocab = pipeline.vocab
        fallback = np.array([vocab.get(f"<0x{byte:02X}>", -1) for byte in range(256)], np.int32)
        self._model = (_joins(vocab, spacing), _characters(vocab), fallback, *_merges(pipeline))
        self._spacing = spacing
        self._trie = _trie(pipeline.added)
        self._matchable = np.ones((2, len(vocab) + len(pipeline.added)), np.bool_)
        self._matchable[1, [token.id for token in pipeline.added if token.special]] = False
        self._idle_caches: list[Ints] = []

    def encode_batch_flat(self, texts: list[str], split_special_tokens: bool) -> tuple[Array, Array]:
        try:
            cache = self._idle_caches.pop()
        except IndexError:  # each call in progress has its own
            cache = _new_cache()
        groups = bounds(list(map(len, texts)))[:-1] // _CHARACTERS_AT_ONCE
        cuts = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(texts)]
        matchable = self._matchable[int(split_special_tokens)]
        ids, sizes = zip(
            *(self._encode(texts[a:b], matchable, cache) for a, b in itertools.pairwise(cuts)), strict=True
        )
        self._idle_caches.append(cache)
        return np.concatenate(ids), bounds(np.concatenate(sizes))

    def _encode(self, texts: list[str], matchable: Array, cache: Ints) -> tuple[Array, Ints]:
        """The ids, and how many each text has. Buffers fit the worst case; pages that stay untouched cost nothing."""
        # 1. Divide the texts into stretches between added tokens.
        # 2. Normalize the spaces of each stretch.
        # 3. Encode each stretch word by word. A stretch with no token after it ends a text.
        encoded = list(map(str.encode, texts))
        data = np.frombuffer(b"".join(encoded), np.uint8)
        offsets = bounds(list(map(len, encoded)))
        stretches = np.empty((len(data) + len(texts), 3), np.int64)
        stretches = stretches[: bpe_kernels.find_added(data, offsets, *self._trie, matchable, stretches)]
        text = np.empty(len(data) + len(stretches) + bpe_kernels.KEY_BYTES, np.uint8)
        spacing = self._spacing
        tokens = stretches[:, 2].copy()
        edges = bpe_kernels.normalize(data, stretches, spacing.first, spacing.later, spacing.doubles, text)
        ids = np.empty(len(text), np.uint32)
        scratch = np.empty((5, np.diff(edges).max(initial=1)), np.int64)
        starts = bpe_kernels.encode_words(text, edges, tokens, self._model, cache, scratch, ids)
        return ids[: starts[-1]].copy(), np.diff(starts[1:][tokens < 0], prepend=0)


def _new_cache() -> Ints:
    """An empty cache of words, aligned so that each row lies in one of the processor's cache lines."""
    memory = np.zeros(8 * bpe_kernels.CACHE_ROWS + 8, np.int64)
    return memory[-memory.ctypes.data % 64 // 8 :][: 8 * bpe_kernels.CACHE_ROWS].reshape(-1, 8)


def _joins(vocab: Mapping[str, int], spacing: Spacing) -> Array:
    """For each two bytes, whether they can be neighbours in a token. No merge crosses the others."""
    data = np.frombuffer(b"\xff".join(token.replace("▁", " ").encode() for token in vocab), np.uint8)
    joins = np.zeros((256, 256), np.bool_)
    joins[data[:-1], data[1:]] = True
    joins[:, 0x80:0xC0] = True  # the inside of a character
    if spacing.splits:
        joins[:, ord(" ")] = False
    return joins


def _characters(vocab: Mapping[str, int]) -> Array:
    """The id of each code point, or -1."""
    known = {ord(token): index for token, index in vocab.items() if len(token) == 1} | {ord(" "): vocab["▁"]}
    ids = np.full(max(known) + 1, -1, np.int32)
    ids[list(known)] = list(known.values())
    return ids


def _merges(pipeline: Pipeline) -> tuple[Ints, Ints]:
    """The table of ranks, and the id that each rank makes."""
    vocab = pipeline.vocab
    merges = msgspec.json.decode(pipeline.raw_model["merges"], type=list[str | tuple[str, str]])
    lines = (merge for merge in merges if isinstance(merge, tuple) or not merge.startswith("#version"))
    parts = [merge.split(" ") if isinstance(merge, str) else merge for merge in lines]
    pairs = np.array([vocab[left] << 32 | vocab[right] for left, right in parts], np.int64)
    merged = np.array([vocab[left + right] for left, right in parts], np.int64)
    return bpe_kernels.rank_pairs(pairs, 1 << (3 * len(pairs)).bit_length()), merged


def _trie(added: list[AddedToken]) -> tuple[Array, Array]:
    """The node that each byte leads to from each node, or 0, and the token that ends at each node, or -1."""
    nodes = {b"": 0}
    ids = {token.content.encode(): token.id for token in added}
    for content in ids:
        for stop in range(len(content)):
            nodes.setdefault(content[: stop + 1], len(nodes))
    trie = np.zeros((len(nodes), 256), np.int32)
    for prefix, node in itertools.islice(nodes.items(), 1, None):
        trie[nodes[prefix[:-1]], prefix[-1]] = node
    return trie, np.array([ids.get(prefix, -1) for prefix in nodes], np.int32)
