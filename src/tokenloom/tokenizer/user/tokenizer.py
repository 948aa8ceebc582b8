"""Runs a user's tokenizer object, and checks what it gives."""

import contextlib
import copy
import functools
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import BadRecord, TokenloomError, printable
from tokenloom.tokenizer.base import Encoded, Ids, refuse_surrogates
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.user.ids_only import IdsOnlyTokenizer
from tokenloom.tokenizer.user.offsets import find_offsets

_BROKEN = "\ufffd"
# So many first texts are encoded twice, and then one in so many.
_CHECKED = 64
_NO_IDS = np.zeros(0, np.uint32)


class BadText(BadRecord):
    """The tokenizer cannot take one text. Whoever catches it adds file and line."""


class BadTokenizer(TokenloomError):
    """One text shows a fault of the tokenizer, which leaving that text out would not mend."""


class UserTokenizer(IdsOnlyTokenizer):
    """Calls the object from one thread at a time, since it need not be safe in several."""

    def __init__(
        self, definition: Definition, given: Any, running: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        """The object is called only inside `running`."""
        super().__init__(definition)
        self.decodes = self._description.decodes
        self.was_used = False
        self._given = given
        self._running = running
        self._lock = threading.RLock()
        self._name = definition.name
        self._controls = re.compile(f"({'|'.join(map(re.escape, self.control_tokens)) or '(?!)'})")
        self._piece = functools.cache(self._decode_one)
        self._texts_seen = 0
        self._checks_all = False
        try:
            self._witness = copy.deepcopy(given)
            """Sees only the texts that are checked, so ids that depend on earlier texts come out differently."""
        except Exception:  # a user's object can fail in any way
            self._witness = given

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.definition, "tokenizer")

    @contextlib.contextmanager
    def _calling(self) -> Any:
        with self._lock, self._running():
            self.was_used = True
            yield

    def token_id(self, text: str) -> int | None:
        if text in self.control_tokens:
            return self.control_tokens[text]
        with contextlib.suppress(BadText):
            if len(ids := self.encode(text)) == 1 and (not self.decodes or self.decode(ids) == text):
                return int(ids[0])
        return None

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        refuse_surrogates(texts)
        with self._calling():
            self._require_no_frame(parse_special)
            encode = self._encode_parsing if parse_special else self._encode
            rows = [encode(self._given, text) for text in texts]
            ids = np.concatenate([_NO_IDS, *rows])
            offsets = bounds(list(map(len, rows)))
            if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
                at = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
                text = texts[np.searchsorted(offsets, at, "right") - 1]
                raise BadTokenizer(
                    f"{self._name}.encode gives the id {ids[at]:,} for {_quoted(text)}, "
                    f"and its vocab_size is {self.vocab_size:,}. Make vocab_size the largest id plus one, and give no "
                    "negative id."
                )
            for at in self._to_check(len(texts)):
                if not np.array_equal(rows[at], encode(self._witness, texts[at])):
                    self._checks_all = True  # so that a search for the record fails again
                    raise BadTokenizer(
                        f"{self._name}.encode is not deterministic: it gives two results for {_quoted(texts[at])}. "
                        "Turn off any sampling, and finish its vocabulary before it is used."
                    )
        return ids.astype(np.uint32), offsets

    def _to_check(self, count: int) -> list[int]:
        """Which of the next texts to encode again, the last first."""
        numbers = self._texts_seen + np.arange(count)
        self._texts_seen += count
        return np.flatnonzero((numbers < _CHECKED) | (numbers % _CHECKED == 0) | self._checks_all)[::-1].tolist()

    def _encode(self, given: Any, text: str) -> Array:
        if not text:
            return _NO_IDS
        try:
            result = given.encode(text)
            result = list(result) if isinstance(result, bytes | bytearray) or hasattr(result, "__next__") else result
        except Exception as error:  # a user's object can fail in any way
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = printable(f"{type(error).__name__}: {error!s:.200}, at {frame.filename}:{frame.lineno}")
            raise BadText(f"{self._name}.encode fails on {_quoted(text)} ({cause}). Make it take this text.") from error
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            ids = np.array(result) if isinstance(result, list) else np.asarray(result)
            if ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)):
                return ids.astype(np.int64)
        raise BadTokenizer(
            f"{self._name}.encode gives {result!r:.60} for {_quoted(text)}. Make it return a flat list or array of "
            "whole numbers."
        )

    def _encode_parsing(self, given: Any, text: str) -> Array:
        """Each stretch between control strings is a text of its own."""
        parts = enumerate(self._controls.split(text))
        return np.concatenate(
            [[self.control_tokens[part]] if n % 2 else self._encode(given, part) for n, part in parts]
        )

    @functools.cached_property
    def _frame(self) -> list[int]:
        """The ids that the object puts around every text."""
        try:
            return list(map(int, self._given.encode("")))
        except Exception:  # it need not take an empty text
            return []

    def _require_no_frame(self, in_stretches: bool) -> None:
        if self._frame and (in_stretches or {self.bos_id, self.eos_id}.intersection(self._frame)):
            raise BadTokenizer(
                f"{self._name}.encode adds {self._frame!r:.60} to every text, and these would be repeated. Make it "
                "add nothing, and give them as bos_id and eos_id."
            )

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        if parse_special:
            return self.encode_parts(self._controls.split(text))
        self._require_decode()
        ids = self.encode(text)
        with self._calling():
            self._require_no_frame(in_stretches=True)
            offsets = find_offsets(text, ids.tolist(), self._piece, lambda some: self._decode(some) or "")
        if offsets is None:
            raise BadText(
                f"a loss mask needs to know which characters each token stands for, and the tokens of {_quoted(text)} "
                f"do not spell it: {self._name}.decode gives {_quoted(self.decode(ids))}. Make encode lose nothing but "
                "white space, or give the text in the form that decode returns."
            )
        return ids, offsets

    def _decode(self, ids: list[int]) -> str | None:
        """None where the object fails, as it may on a part of a character or on an id that it never gives."""
        try:
            text = self._given.decode(ids)
        except Exception:  # a user's object can fail in any way
            return None
        if not isinstance(text, str | bytes):
            raise TokenloomError(f"{self._name}.decode gives {text!r:.60}. Make it return text.")
        return text if isinstance(text, str) else text.decode(errors="replace")

    def _decode_one(self, token: int) -> str:
        text = self._decode([token])
        return _BROKEN if text is None else text

    def decode(self, ids: Sequence[int] | Array) -> str:
        if not self.decodes:
            return super().decode(ids)
        tokens = np.asarray(ids, np.int64)
        with self._calling():
            # BOS and EOS are spelled out where the object has no text for them.
            silent = {
                number: text for text, number in self.control_tokens.items() if self._piece(number) in ("", _BROKEN)
            }
            texts = []
            start = 0
            for at in [*np.flatnonzero(np.isin(tokens, list(silent))).tolist(), len(tokens)]:
                texts.append(self._decode_leniently(tokens[start:at].tolist()))
                texts += [silent[token] for token in tokens[at : at + 1].tolist()]
                start = at + 1
        return "".join(texts)

    def _decode_leniently(self, ids: list[int]) -> str:
        """Where the object fails, the cause is mostly a character that is cut at one end."""
        for head, tail in sorted(np.ndindex(4, 4), key=sum) if ids else ():
            if head + tail < len(ids) and (text := self._decode(ids[head : len(ids) - tail])) is not None:
                return _BROKEN * head + text + _BROKEN * tail
        return "".join(map(self._piece, ids))

    def token_bytes(self) -> NDArray[np.int32]:
        self._require_decode()
        return self._token_bytes

    def token_weights(self) -> NDArray[np.int32]:
        """Without `decode`, a document's bytes are divided evenly among its tokens."""
        return self._token_bytes

    def _require_decode(self) -> None:
        if not self.decodes:
            raise BadTokenizer(
                f"{self._name} has no decode, and a loss mask, like the size of data that is already tokenized, needs "
                "the characters of each token. Give it decode(ids)."
            )

    @functools.cached_property
    def _token_bytes(self) -> NDArray[np.int32]:
        sizes = np.ones(self.vocab_size, np.int32)
        if self.decodes:
            with self._calling():
                pieces = (self._decode_one(token).replace(_BROKEN, "?") for token in range(self.vocab_size))
                sizes[:] = [len(piece.encode(errors="replace")) for piece in pieces]
        sizes[list(self.control_tokens.values())] = 0
        return sizes


def _quoted(text: str) -> str:
    return repr(text[:60]) + ("..." if len(text) > 60 else "")
