"""tiktoken encodings. `tiktoken` is the reference, and fastokens runs in its place for OpenAI's own patterns."""

import base64
import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.tokenizer import cuts, patterns
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer, character_spans, import_extra
from tokenloom.tokenizer.definition import Definition, json_file
from tokenloom.tokenizer.fast import FastEngine
from tokenloom.tokenizer.guards import Risks

_BLANKS = tuple(blank for blank in map(chr, range(0x3001)) if blank.isspace() and blank not in "\r\n")
# For each known pattern, the one that fastokens runs. It has a quick scanner for Llama 3's, which differs from
# cl100k's only where a text ends in a blank.
_FAST_PATTERNS = {
    **{pattern: (pattern, Risks()) for pattern, *rest in patterns.SPLITS if not rest},
    patterns.GPT2: (patterns.GPT2, Risks()),
    patterns.R50K: (patterns.GPT2, Risks()),
    patterns.CL100K: (patterns.LLAMA3, Risks(endings=_BLANKS)),
}


def from_name(spec: str) -> Definition:
    package = import_extra("tiktoken", spec)
    name = spec.removeprefix("tiktoken:")
    known = package.list_encoding_names()
    if name not in known:
        raise TokenloomError(f'tiktoken has no encoding "{name}". {nearest(name, known)}')
    try:
        return from_encoding(package.get_encoding(name))
    except (OSError, ValueError) as error:
        raise TokenloomError(
            f'The vocabulary of "{spec}" cannot be downloaded ({type(error).__name__}). Run once with a connection, '
            "or point TIKTOKEN_CACHE_DIR to a folder that has it."
        ) from error


def from_encoding(encoding: Any) -> Definition:
    # tiktoken has no public way to export an encoding. Its README uses these attributes to extend one.
    ranks = sorted((rank, token) for token, rank in encoding._mergeable_ranks.items())
    files = {
        "ranks.tiktoken": b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in ranks),
        "settings.json": json_file({"pattern": encoding._pat_str, "special_tokens": encoding._special_tokens}),
    }
    return Definition.of("tiktoken", f"tiktoken:{encoding.name}", files)


class TiktokenTokenizer(Tokenizer):
    """A tokenizer that a tiktoken encoding defines: a splitting pattern, ranked tokens and control tokens."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        package = import_extra("tiktoken", definition.name)
        try:
            settings = json.loads(definition.files["settings.json"])
            self._pattern = settings["pattern"]
            self.control_tokens = settings["special_tokens"]
            self._file = definition.files["ranks.tiktoken"]
            words = self._file.split()
            self._ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
            self._encoding = package.Encoding(
                definition.name, pat_str=self._pattern, mergeable_ranks=self._ranks, special_tokens=self.control_tokens
            )
        except (ValueError, KeyError) as error:
            raise TokenloomError(f'The files of "{definition.name}" are damaged ({error}). Prepare again.') from error
        self.vocab_size = self._encoding.n_vocab
        for role, usual in {
            "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<|bos|>"),
            "eos_token": ("<|end_of_text|>", "<|endoftext|>"),
        }.items():
            if found := [token for token in usual if token in self.control_tokens]:
                self.named_tokens[role] = found[0]
        self.bos_id = self.control_tokens.get(self.named_tokens.get("bos_token", ""))
        self.eos_id = self.control_tokens.get(self.named_tokens.get("eos_token", ""))
        self._fast = FastEngine(definition.name, self._build_fast, self._encode_by_reference, self._risks())

    @property
    def engine(self) -> str:
        return "tiktoken" if self._fast.refusal else "fastokens"

    @property
    def engine_note(self) -> str:
        return self._fast.refusal

    def warm_up(self) -> Future[Any] | None:
        return self._fast.begin_building()

    def token_id(self, text: str) -> int | None:
        return self.control_tokens.get(text, self._ranks.get(text.encode()))

    def lineage(self) -> tuple[str, dict[str, int]]:
        return digest("tiktoken", self._pattern, xxhash.xxh3_128_hexdigest(self._file)), dict(self.control_tokens)

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        # fastokens is given no control tokens: tiktoken has its own rules for finding them.
        return self._encode_by_reference(texts, True) if parse_special else self._fast.encode_batch(texts, False)

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        ids = self._encode_by_reference([text], parse_special)[0]
        return ids, character_spans(text, np.fromiter(map(len, self._encoding.decode_tokens_bytes(ids.tolist())), int))

    def decode(self, ids: Sequence[int] | Array) -> str:
        ids = np.asarray(ids, np.int64)
        ids = ids[ids < self.vocab_size]
        used = (self._sizes[ids] > 0) | np.isin(ids, list(self.control_tokens.values()))
        return str(self._encoding.decode(ids[used].tolist()))

    def token_bytes(self) -> NDArray[np.int32]:
        return self._sizes

    def spellings(self) -> list[bytes]:
        found = [b" "] * self.vocab_size
        for token, index in self._ranks.items():
            found[index] = token
        return found

    def _find_cuts(self) -> cuts.Cuts | None:
        return cuts.at_word_edges(self.control_tokens) if self._pattern in _FAST_PATTERNS else None

    @cached_property
    def _sizes(self) -> NDArray[np.int32]:
        sizes = np.zeros(self.vocab_size, np.int32)
        sizes[list(self._ranks.values())] = list(map(len, self._ranks))
        sizes.flags.writeable = False
        return sizes

    def _risks(self) -> Risks | str:
        if self._pattern not in _FAST_PATTERNS:
            return "its pattern is not one that fastokens is known to match"
        if max(self._ranks.values()) != len(self._ranks) - 1:
            return "its ids have gaps"
        return _FAST_PATTERNS[self._pattern][1]

    def _encode_by_reference(self, texts: list[str], parse_special: bool) -> Encoded:
        # Unlike `encode`, this does not replace lone surrogates.
        allowed = "all" if parse_special else set[str]()
        rows = [self._encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=()) for text in texts]
        return np.concatenate([np.empty(0, np.uint32), *rows]), bounds(list(map(len, rows)))

    def _build_fast(self, fastokens: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "ranks.tiktoken")
            path.write_bytes(self._file)
            return fastokens.Tokenizer.from_tiktoken(str(path), _FAST_PATTERNS[self._pattern][0], {})
