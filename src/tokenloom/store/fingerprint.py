"""The two definitions of a split's fingerprint. Both are functions of its words: the hashes of its documents, in order.

A split of up to MOST_STREAMED documents has the XXH3-128 of its words, which one process must read from first to last.
A larger one has a hash of their polynomial sum, which can be added up from the sums of its parts.
"""

import functools
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array
from tokenloom.hashing import digest

MOST_STREAMED = 1 << 22
_PRIME = (1 << 127) - 1
_BASE = 0x1E3779B97F4A7C15F39CC0605CEDC835
_MARK = "00000002"
"""Ends a summed fingerprint."""
_AT_ONCE = 4096


class WordSum(msgspec.Struct, frozen=True):
    """The sum of word[i] * BASE ** i modulo PRIME. `a + b` is that of a's words followed by b's."""

    words: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    value: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")] = "0" * 32

    @classmethod
    def of(cls, words: Array) -> "WordSum":
        """`words` is a flat array of uint64."""
        powers, step = _powers()
        total = 0
        # Horner's rule over runs of words. Within a run, 16-bit limbs of the words meet 32-bit limbs of the powers, so
        # that each sum of products is exact in 64 bits.
        for start in reversed(range(0, len(words), _AT_ONCE)):
            limbs = np.ascontiguousarray(words[start : start + _AT_ONCE], "<u8").view("<u2").reshape(-1, 4)
            sums = np.einsum("in,jn->ij", limbs.T.astype(np.uint64, order="C"), powers[:, : len(limbs)]).tolist()
            own = sum(sums[i][j] << (16 * i + 32 * j) for i in range(4) for j in range(4))
            total = (total * step + own) % _PRIME
        return cls(len(words), f"{total:032x}")

    def __add__(self, later: "WordSum") -> "WordSum":
        total = (int(self.value, 16) + int(later.value, 16) * pow(_BASE, self.words, _PRIME)) % _PRIME
        return WordSum(self.words + later.words, f"{total:032x}")

    @property
    def fingerprint(self) -> str:
        data = self.words.to_bytes(8, "little") + int(self.value, 16).to_bytes(16, "little")
        return _marked(xxhash.xxh3_128_hexdigest(data))


def is_large(documents: int) -> bool:
    """Whether a split of this size gets a summed fingerprint."""
    return documents > MOST_STREAMED


def is_summed(fingerprint: str) -> bool:
    """False for a small split, and for a large one in a store that was written before there were sums."""
    return fingerprint.endswith(_MARK)


def recorded(fingerprint: str) -> str:
    """What a state keeps of a fingerprint: all of a summed one, so that the two can be told apart."""
    return fingerprint if is_summed(fingerprint) else fingerprint[:16]


def of_layers(fingerprints: Sequence[str]) -> str:
    """The fingerprint of a repeated split, from those of its layers."""
    joined = digest(list(fingerprints))
    return _marked(joined) if any(map(is_summed, fingerprints)) else joined


def _marked(fingerprint: str) -> str:
    return fingerprint[: -len(_MARK)] + _MARK


@functools.cache
def _powers() -> tuple[Array, int]:
    """The four 32-bit limbs of the first _AT_ONCE powers of the base, and the next power."""
    powers = [1]
    for _ in range(_AT_ONCE):
        powers.append(powers[-1] * _BASE % _PRIME)
    data = b"".join(power.to_bytes(16, "little") for power in powers[:-1])
    return np.frombuffer(data, "<u4").reshape(-1, 4).T.astype(np.uint64, order="C"), powers[-1]
