"""Stable hashes of JSON values. They name cache entries and seed every order, so their values may never change."""

import json

import xxhash


def _canonical(parts: tuple[object, ...]) -> bytes:
    return json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()


def digest(*parts: object) -> str:
    """32 hex digits that stand for these JSON values. The order of a mapping's keys does not matter."""
    return xxhash.xxh3_128_hexdigest(_canonical(parts))


def key(*parts: object) -> int:
    """A 64-bit key that stands for these JSON values."""
    return xxhash.xxh3_64_intdigest(_canonical(parts))
