"""Checks a user's tokenizer object, and names it by its code and values."""

import contextlib
import functools
import operator
import os
import pickle
import uuid
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.user import shipping
from tokenloom.tokenizer.user.ids_only import FAMILY, FILE, Description, IdsOnlyTokenizer
from tokenloom.tokenizer.user.tokenizer import UserTokenizer
from tokenloom.user_code.function import UserFunction
from tokenloom.user_code.object_hash import own_fingerprint

MOST_IDS = 1 << 24
"""Each is decoded once, and has an entry in a store's table of sizes."""

_alive: "weakref.WeakValueDictionary[str, UserDefinition]" = weakref.WeakValueDictionary()


class _AsFunction:
    """The object as a callable, which is what `UserFunction` can key."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        if (fingerprint := own_fingerprint(tokenizer)) is not None:
            # With the class's name, so that two classes may both say "v1".
            self.fingerprint = digest(type(tokenizer).__name__, repr(fingerprint))

    def __call__(self, text: str) -> Any:
        return self.tokenizer.encode(text)


@dataclass(frozen=True, eq=False)
class UserDefinition(Definition):
    """Besides the description that a store gets, it has the object, or a pickle of it that is read when needed."""

    given: UserFunction | bytes | None = field(repr=False)
    logs_reads: bool
    """Whether the files that the object opens are noted for later keys."""
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        _alive[self.serial] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.serial, self.name, self.files, self.fingerprint, self._packed, self.logs_reads)

    @functools.cached_property
    def _packed(self) -> bytes | None:
        return shipping.pack(self.given) if isinstance(self.given, UserFunction) else self.given

    @functools.cached_property
    def tokenizer(self) -> IdsOnlyTokenizer:
        if self.given is None:
            return IdsOnlyTokenizer(self, "it could not be pickled for this process")
        try:
            function: Any = pickle.loads(self.given) if isinstance(self.given, bytes) else self.given
        except Exception as error:  # a user's object can fail in any way
            raise TokenloomError(
                f"The tokenizer {self.name} cannot be rebuilt in another process ({type(error).__name__}: {error}). "
                "Install what it imports on every machine, or prepare on one."
            ) from None
        running = function.running if self.logs_reads else contextlib.nullcontext
        return UserTokenizer(self, function.function.func.tokenizer, running)

    @functools.cached_property
    def portable(self) -> bool:
        """Whether it runs in another process. Raises if it gives other ids there."""
        if not isinstance(self.given, UserFunction) or self._packed is None:
            return self._packed is not None
        function: Any = self.given
        with function.running() if self.logs_reads else contextlib.nullcontext():
            expected = shipping.probe(function.function.func.tokenizer)
        return shipping.runs_elsewhere(self.name, self._packed, expected)

    def keep_key(self) -> None:
        """What the object has done to itself so far, such as filling a memo, gives it no new key later."""
        tokenizer = vars(self).get("tokenizer")
        if isinstance(self.given, UserFunction) and isinstance(tokenizer, UserTokenizer) and tokenizer.was_used:
            with self.given.keeping_key():
                tokenizer.was_used = False


def _unpickle(serial: str, name: str, files: dict[str, bytes], fingerprint: str, *rest: Any) -> UserDefinition:
    """The process that pickled it gets the same object back, since unpickling a class there would alter that class."""
    packed, logs_reads = rest
    return _alive.get(serial) or UserDefinition(FAMILY, name, files, fingerprint, packed, logs_reads, serial)


def from_object(given: Any, base: Path, read_logs: Path | None) -> UserDefinition:
    """`read_logs` is where the cache notes the files that users' code reads."""
    name = type(given).__name__
    size = _number(given, "vocab_size", 1, MOST_IDS)
    if size is None:
        raise TokenloomError(f"{name}.vocab_size is None. Make it the largest id plus one.")
    facts = {
        "vocab_size": size,
        "bos_id": _number(given, "bos_id", 0, size - 1),
        "eos_id": _number(given, "eos_id", 0, size - 1),
    }
    # Without a cache nothing is logged, so any folder without logs will do.
    function = UserFunction(_AsFunction(given), "tokenizer", base, read_logs or Path(os.path.dirname(__file__)))
    parts = {part: value for part, value in function.parts.items() if not part.startswith(("file ", "library "))}
    description = Description(
        key=function.key,
        lineage=digest(parts, facts),
        vocab_size=size,
        bos_id=facts["bos_id"],
        eos_id=facts["eos_id"],
        decodes=callable(getattr(given, "decode", None)),
    )
    plain = Definition.of(FAMILY, name, {FILE: msgspec.json.encode(description)})
    return UserDefinition(FAMILY, name, plain.files, plain.fingerprint, function, read_logs is not None)


def _number(given: Any, attribute: str, least: int, most: int) -> int | None:
    """An attribute, or what a method of that name returns."""
    value = getattr(given, attribute, None)
    with contextlib.suppress(TypeError):
        value = value() if callable(value) else value
        if value is None:
            return None
        if not isinstance(value, bool) and least <= operator.index(value) <= most:
            return operator.index(value)
    raise TokenloomError(
        f"{type(given).__name__}.{attribute} should be a whole number from {least} to {most:,} (got {value!r:.60})."
    )
