"""The `bytes` tokenizer: each byte of UTF-8 is its own id, and 255, which UTF-8 never uses, is BOS."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.hashing import digest
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer, character_spans
from tokenloom.tokenizer.cuts import Cuts
from tokenloom.tokenizer.definition import Definition

DEFINITION = Definition.of("bytes", "bytes", {})
_BOS = "<|bos|>"
_BOS_ID = 255


class ByteTokenizer(Tokenizer):
    """A tokenizer whose ids are the bytes of UTF-8. It needs no file."""

    vocab_size = 256
    bos_id = _BOS_ID
    adds_bos = True
    wrap = ((_BOS_ID,), ())
    releases_gil = False

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.control_tokens = {_BOS: _BOS_ID}
        self.named_tokens = {"bos_token": _BOS}

    def token_id(self, text: str) -> int | None:
        return ord(text) if len(text) == 1 and text.isascii() else self.control_tokens.get(text)

    def lineage(self) -> tuple[str, dict[str, int]]:
        return digest("bytes"), dict(self.control_tokens)

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        rows = list(map(str.encode, texts))
        if parse_special:
            rows = [row.replace(_BOS.encode(), b"\xff") for row in rows]
        return np.frombuffer(b"".join(rows), np.uint8).astype(np.uint32), bounds(list(map(len, rows)))

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        ids = self.encode(text, parse_special)
        return ids, character_spans(text, np.where(ids == _BOS_ID, len(_BOS), 1))

    def decode(self, ids: Sequence[int] | Array) -> str:
        return np.asarray(ids).astype(np.uint8).tobytes().replace(b"\xff", _BOS.encode()).decode(errors="replace")

    def token_bytes(self) -> NDArray[np.int32]:
        return np.array([1] * _BOS_ID + [0], np.int32)

    def spellings(self) -> list[bytes]:
        return [*(bytes([byte]) for byte in range(_BOS_ID)), b" "]

    def _find_cuts(self) -> Cuts:
        return Cuts(re.compile(""), lambda before, after: True, (_BOS,))
