"""What every kind's encoder offers, and the steps that they share."""

import io
import itertools
from collections.abc import Iterator
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.read import Field, Where
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.store.shard import Encoded
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import Definition, Tokenizer, load

# Raise this when any encoder's output changes: every shard is then made anew.
VERSION = 4
SURROGATE = "the text has a lone surrogate, which is half of a character and cannot be tokenized. Mend or remove it."
ID_LIMIT = 1 << 32
"""Without a tokenizer, ids are below this."""
LARGEST_IDS = "largest_ids"
"""An array with each document's largest id, where no tokenizer gives the size of the vocabulary."""
_SHORT_TOKENS = 256


class Encoder(Protocol):
    """Can be pickled, and used from several threads at once."""

    kind: str
    masked: bool
    bos_id: int | None
    """The token that starts every document, if there is one."""
    wanted: frozenset[str] | None
    """The top-level fields that it reads. None stands for all."""
    portable: bool
    """Whether it may run in another process. A user's function may not."""
    notes: list[str]
    """What was detected or assumed."""
    detected: object
    """JSON for all that it learned from the first records. Part of each shard's name."""

    @property
    def python_bound(self) -> float:
        """How long it holds the GIL for a byte of input: 1 for as long as rendering chats does, and 0 for hardly."""

    def encode(self, records: list[Any]) -> Iterator[Encoded]: ...

    def review(self, records: list[Any], opening: bool) -> list[str]:
        """The fields of these records that no sample uses. Raises BadFile where one of them should be.

        `opening` says that they start a file. Later records are held to what the source's first ones showed.
        """


@runtime_checkable
class TakesColumns(Protocol):
    """An Encoder whose records may also be `Columns`, which spare a dict for each."""

    takes_columns: Literal[True]


def fields_in_use(source: Source) -> frozenset[str]:
    """The squashed names of the fields that `where` tests, and that `keep` and `holdout` read."""
    specs = [*(kept.field for kept in (source.keep or {}).values()), *filter(None, [source.holdout_keys.by])]
    roots = Where(source.where or {}).roots.union(*(Field(spec, "keep").roots for spec in specs))
    return frozenset(map(squashed, roots))


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.min_scalar_type(vocab_size - 1)


def tokenizer_of(definition: Definition) -> Tokenizer | None:
    """None where the recipe names no tokenizer."""
    return None if definition == NO_TOKENIZER else load(definition)


def stored_type(definition: Definition) -> np.dtype[Any]:
    """The type in which shards hold this tokenizer's ids."""
    tokenizer = tokenizer_of(definition)
    return id_type(tokenizer.vocab_size if tokenizer else ID_LIMIT)


def hash_pairs(digests: list[bytes]) -> Array:
    """128-bit digests as two columns."""
    return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2).astype(np.uint64)


def hash_tokens(tokens: Array, lengths: Ints) -> Array:
    """A hash of each document's ids as 32-bit numbers, so that it does not depend on how wide they are stored."""
    data = tokens.astype("<u4", copy=False).data
    documents: Iterator[bytes | memoryview]
    if len(tokens) > _SHORT_TOKENS * len(lengths):
        documents = (data[start:stop] for start, stop in itertools.pairwise(bounds(lengths).tolist()))
    else:  # a stream copies them, but needs no loop in Python
        documents = map(io.BytesIO(data).read, (4 * lengths).tolist())
    return np.frombuffer(b"".join(map(xxhash.xxh3_64_digest, documents)), ">u8").astype(np.uint64)


def frame_id(key: str, choice: bool | int | str, definition: Definition) -> int | None:
    """The id that the value of a key stands for. Without a tokenizer it has to be an id."""
    if tokenizer := tokenizer_of(definition):
        return frame_token(key, choice, tokenizer)
    if choice is False:
        return None
    if choice is True or isinstance(choice, str) or not 0 <= choice < ID_LIMIT:
        raise TokenloomError(f"{key}: without a tokenizer, give an id from 0 to 2^32 - 1 (got {choice}).")
    return choice


def frame_token(key: str, choice: bool | int | str | None, tokenizer: Tokenizer) -> int | None:
    """The id that the source key `bos` or `eos` asks for."""
    own = tokenizer.bos_id if key == "bos" else tokenizer.eos_id
    if choice is None:
        return own if key == "eos" or tokenizer.adds_bos else None
    if choice is False:
        return None
    name = tokenizer.definition.name
    if choice is True:
        if (found := tokenizer.eos_id if own is None else own) is None:
            raise TokenloomError(f"{key}: true, but {name} has no {key.upper()} token. Set {key} to a token, or false.")
        return found
    found = tokenizer.token_id(choice) if isinstance(choice, str) else choice
    if found is None or not 0 <= found < tokenizer.vocab_size:
        raise TokenloomError(f"{key}: {choice!r} is not a token of {name}. Give one token's text, or its id.")
    return found
