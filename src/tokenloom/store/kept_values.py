"""The values of the fields that `keep` stores beside the tokens, and how they are written.

Numbers, and arrays of numbers that have one shape, are stored as an array. Anything else is stored as JSON. Each chunk
takes the narrowest form that holds its values, and `common_type` widens those, so a column's type follows from its
values alone and not from where chunks and shards end.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints, bounds, scramble
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest, key
from tokenloom.store.columns import Column

_EXACT_IN_FLOAT = 1 << 53
_NARROWEST_FIRST = ("bool", "int64", "float32", "float64")


class KeptType(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a kept column holds. Among floats, NaN stands for null."""

    dtype: Literal["bool", "int64", "float32", "float64", "json"]
    shape: tuple[int, ...] = ()
    """Of one value."""
    per: Literal["document", "token"] = "document"
    wide: bool = False
    """Whether it has whole numbers that a float would round."""


JSON = KeptType("json")


def common_type(name: str, types: Iterable[KeptType]) -> KeptType:
    """The narrowest type that holds the values of all of these."""
    first, *others = distinct = list(dict.fromkeys(types))
    if not others:
        return first
    if any(other.per != first.per or (first.per == "token" and other.shape != first.shape) for other in others):
        found = " and ".join(dict.fromkeys(f"{one.shape} for each {one.per}" for one in distinct))
        raise TokenloomError(f'keep: the values of "{name}" have the shapes {found}. Give them one shape.')
    if JSON in distinct or any(other.shape != first.shape for other in others):
        return JSON
    dtype = max((one.dtype for one in distinct), key=_NARROWEST_FIRST.index)
    wide = any(one.wide for one in distinct)
    return JSON if wide and dtype == "float64" else KeptType(dtype, first.shape, first.per, wide)


def stored_columns(name: str, kept: KeptType) -> list[Column]:
    """The arrays that hold a kept column. The first has the values, and a second the bytes of each one's JSON."""
    suffix = name if re.fullmatch(r"[a-z0-9_]{1,60}", name) else digest(name)
    if kept.dtype == "json":
        return [Column(f"keep_{suffix}", "list", (f"bytes_{suffix}", 0)), Column(f"bytes_{suffix}")]
    return [Column(f"keep_{suffix}", kept.per)]


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is neither numbers nor JSON")
    return value.tolist()


_to_json = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode


def as_json(value: Any) -> Any:
    """A value that was read from a column, as plain lists and numbers, with None for NaN."""
    return msgspec.json.decode(_to_json(value))


@dataclass(frozen=True)
class KeptValues:
    """One kept column of some consecutive documents."""

    type: KeptType
    data: Array
    """A row for each document or token, or the bytes of JSON."""
    hashes: Array
    """Of each document's value, whatever form it is stored in."""
    sizes: Ints | None = None
    """For JSON, the bytes of each document's."""

    @classmethod
    def of_documents(cls, values: list[Any]) -> "KeptValues":
        """Raises TypeError for a value that cannot be stored."""
        numbers = _as_numbers(values)
        if numbers is not None:
            wide = numbers.dtype == np.int64 and bool((np.abs(numbers) > _EXACT_IN_FLOAT).any())
            return cls(_type_of(numbers, wide=wide), numbers, _hash_numbers(numbers))
        texts = list(map(_to_json, values))
        hashes = np.array(list(map(xxhash.xxh3_64_intdigest, texts)), np.uint64)
        for at, value in enumerate(values):
            if type(value) is not str and (alone := _as_numbers([value])) is not None:
                hashes[at] = _hash_numbers(alone)[0]
        return cls._of_json(texts, hashes)

    @classmethod
    def of_tokens(cls, arrays: list[Array]) -> "KeptValues":
        """Each array has a row for each token of its document, and all rows have one shape."""
        data = np.concatenate(arrays)
        data = data.astype({"b": bool, "f": np.float32}.get(data.dtype.kind, np.int64), copy=False)
        as_floats = data.astype(np.float32, copy=False)
        edges = itertools.pairwise(bounds(list(map(len, arrays))).tolist())
        hashes = np.array([xxhash.xxh3_64_intdigest(as_floats[a:b].tobytes()) for a, b in edges], np.uint64)
        return cls(_type_of(data, per="token"), data, hashes)

    @classmethod
    def _of_json(cls, texts: list[bytes], hashes: Array) -> "KeptValues":
        return cls(JSON, np.frombuffer(b"".join(texts), np.uint8), hashes, np.array(list(map(len, texts)), np.int64))

    def arrays(self, widened: KeptType) -> list[Array]:
        """Its part of each of the `stored_columns` of a type that is at least as wide as its own."""
        if widened.dtype != "json":
            return [self.data.astype(widened.dtype, copy=False)]
        if self.sizes is None:
            return self._of_json(list(map(_to_json, self.data.tolist())), self.hashes).arrays(widened)
        return [self.data, self.sizes[:, None]]


def _type_of(array: Array, **others: Any) -> KeptType:
    dtype: Any = array.dtype.name
    return KeptType(dtype, array.shape[1:], **others)


def _as_numbers(values: list[Any]) -> Array | None:
    """The values as one array of bool, int64 or float64, if that changes none of them."""
    types = set(map(type, values))
    if str in types or dict in types:
        return None
    try:
        if type(None) in types and all(
            kind is type(None) or issubclass(kind, int | float | np.number) for kind in types
        ):
            array = np.array(values, np.float64)
        else:
            array = np.array(values)
    except (ValueError, OverflowError):  # lists of unlike lengths
        return None
    if array.dtype.kind not in "biuf" or not array.size or array.dtype == np.uint64:
        return None
    if array.dtype.kind != "f":
        return array if array.dtype == bool else array.astype(np.int64, copy=False)
    if int in types and any(type(value) is int and abs(value) > _EXACT_IN_FLOAT for value in values):
        return None
    return array.astype(np.float64, copy=False)


def _hash_numbers(numbers: Array) -> Array:
    """Equal numbers have equal hashes, whether they are flags, whole or floats."""
    floats = numbers.astype(np.float64)
    bits = np.where(np.isnan(floats), np.nan, floats).view(np.uint64)
    if numbers.dtype == np.int64:
        bits = np.where(np.abs(numbers) > _EXACT_IN_FLOAT, numbers.view(np.uint64), bits)
    if numbers.ndim == 1:
        return bits
    salt = key(numbers.shape[1:])
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes(), salt) for row in bits], np.uint64)


def hash_kept(kept: dict[str, KeptValues], hashes: Array) -> Array:
    """Mixes each document's kept values into its hash."""
    for name in sorted(kept):
        hashes = scramble(scramble(hashes ^ np.uint64(key(name))) ^ kept[name].hashes)
    return hashes
