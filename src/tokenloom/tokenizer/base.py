"""The interface that every family of tokenizers implements."""

import importlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.tokenizer.cuts import MOST_UNCUT_BYTES, Cuts, encode_in_pieces
from tokenloom.tokenizer.definition import Definition

Ids = NDArray[np.uint32]
Encoded = tuple[Ids, Ints]

_loaded: dict[str, "Tokenizer"] = {}
_loading = threading.Lock()


class Tokenizer(ABC):
    """A loaded tokenizer. Any method may be called from several threads at once.

    Encoding adds nothing around a text, and never truncates or pads. Control strings in a text stay text unless
    `parse_special`. A lone surrogate raises UnicodeEncodeError. Returned arrays may be read-only.
    """

    vocab_size: int
    """The largest id plus one, added tokens included."""
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    """The token that takes the place of text that the vocabulary cannot spell, if there is one."""
    adds_bos: bool = False
    """Whether the tokenizer, used on its own, puts BOS first."""
    wrap: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """The ids that the tokenizer, used on its own, puts before and after one text."""
    separator: str | None = None
    """Two tokens that change no id beside them when they are put between texts, unless `parse_special`."""
    releases_gil: bool = True
    sizes_give_offsets: bool = True
    """Whether tokens whose `token_bytes` add up to a text's size are taken to spell it."""
    decodes: bool = True
    """False for a user's object that has no `decode`, or is not at hand. `decode` then spells out the ids."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.control_tokens: dict[str, int] = {}
        self.named_tokens: dict[str, str] = {}

    @classmethod
    def shared(cls, definition: Definition) -> "Tokenizer":
        """The process's one tokenizer with this definition."""
        if definition.fingerprint not in _loaded:
            with _loading:
                if definition.fingerprint not in _loaded:
                    _loaded[definition.fingerprint] = cls(definition)
        return _loaded[definition.fingerprint]

    def __repr__(self) -> str:
        return f"<Tokenizer {self.definition.name}: {self.vocab_size} ids, {self.engine}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Engines cannot be pickled, so the definition is sent and loaded again."""
        return type(self).shared, (self.definition,)

    @property
    def engine(self) -> str:
        """The engine that encodes text in bulk."""
        return self.definition.family

    @property
    def engine_note(self) -> str:
        """Why the fast engine is not used. Empty if it is."""
        return ""

    def warm_up(self) -> Future[Any] | None:
        """Starts building the fast engine in the background, if there is one, and returns that work."""
        return None

    @abstractmethod
    def token_id(self, text: str) -> int | None:
        """The id of the token that the vocabulary spells this way."""

    @abstractmethod
    def lineage(self) -> tuple[str, dict[str, int]]:
        """A digest of all that decides ids apart from added tokens, and the added tokens."""

    @abstractmethod
    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        """All ids end to end, and offsets such that text i has `ids[offsets[i]:offsets[i + 1]]`."""

    @abstractmethod
    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        """The ids, and for each the start and stop of its characters. Tokens that split a character all cover it."""

    @abstractmethod
    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text of these ids, with control tokens shown."""

    @abstractmethod
    def token_bytes(self) -> NDArray[np.int32]:
        """For each id, the bytes of UTF-8 text that it stands for; 0 for control tokens and unused ids."""

    def spellings(self) -> list[bytes] | None:
        """For each id, its UTF-8 with any space that divides it from other words. A control token is a space.

        None where a token's text may depend on its neighbours, so that only `decode` can tell it.
        """
        return None

    def token_weights(self) -> NDArray[np.int32]:
        """For each id, its weight where the known bytes of a document are divided among its tokens."""
        return self.token_bytes()

    @abstractmethod
    def _find_cuts(self) -> Cuts | None:
        """Where a text can be cut without changing its ids, or None if no such place is known."""

    @cached_property
    def _cuts(self) -> Cuts | None:
        return self._find_cuts()

    def encode(self, text: str, parse_special: bool = False) -> Ids:
        return self.encode_batch([text], parse_special)[0]

    def encode_parts(self, parts: list[str]) -> tuple[Ids, Ints]:
        """`encode_offsets` of the joined parts. Odd-numbered parts are control tokens, and the others stay text."""
        ids = [np.zeros(0, np.uint32)]
        offsets = [np.zeros((0, 2), np.int64)]
        size = 0
        for number, part in enumerate(parts):
            if number % 2:
                ids.append(np.array([self.control_tokens[part]], np.uint32))
                offsets.append(np.array([[size, size + len(part)]]))
            elif part:
                found, places = self.encode_offsets(part)
                ids.append(found)
                offsets.append(places + size)
            size += len(part)
        return np.concatenate(ids), np.concatenate(offsets)

    def encode_stream(self, chunks: Iterable[str], parse_special: bool = False) -> Iterator[Ids]:
        """The ids of the joined chunks, in parts. Text is held until a place comes where cutting changes no id.

        Raises Uncuttable if none comes for `MOST_UNCUT_BYTES`.
        """
        encode = partial(self.encode_batch, parse_special=parse_special)
        return encode_in_pieces(chunks, self._cuts, encode, MOST_UNCUT_BYTES)


def flatten(rows: Sequence[Sequence[int]]) -> Encoded:
    """Lists of ids as `encode_batch` returns them."""
    offsets = bounds(list(map(len, rows)))
    return np.fromiter(itertools.chain.from_iterable(rows), np.uint32, int(offsets[-1])), offsets


def character_spans(text: str, sizes: Array) -> Ints:
    """The (start, stop) in characters of each token, given the tokens' `sizes` in bytes of the text."""
    begins = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
    character = np.cumsum(begins) - 1
    edges = bounds(sizes)
    return np.stack([character[edges[:-1]], character[edges[1:] - 1] + 1], axis=1)


def refuse_surrogates(texts: Iterable[str]) -> None:
    """Raise UnicodeEncodeError at the first lone surrogate, for engines that report one as something else."""
    for text in texts:
        str.encode(text)


def import_extra(package: str, name: str) -> Any:
    """The optional package that the tokenizer of this name needs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise TokenloomError(
            f'The tokenizer "{name}" needs the {package} package. Run: pip install {package}'
        ) from error
