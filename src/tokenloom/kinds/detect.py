"""Chooses a source's kind: by `kind`, by the keys that only one kind takes, or by the first records."""

import contextlib
from pathlib import Path
from typing import Any

from tokenloom.errors import BadRecord, TokenloomError, nearest
from tokenloom.kinds.encoder import VERSION, Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import KINDS, PLAIN, TOKENIZED
from tokenloom.recipe import Source
from tokenloom.recipe.key_groups import key_names
from tokenloom.tokenizer import Definition
from tokenloom.user_code.chain import Chain
from tokenloom.user_code.function import UserFunction

SPLIT = "split"
"""A role that every kind has, and that no encoder reads."""


def settings(source: Source, definition: Definition, base: Path) -> dict[str, Any]:
    """JSON for all but the input that decides what a shard holds. Reads no record and loads no tokenizer."""
    found = source.given_at("encode")
    found.pop("unknown_tokens", None)  # it only answers a question
    found.pop("keep", None)  # no encoder reads it
    for key, function in source.given_at("encode").items():
        if isinstance(function, UserFunction | Chain):
            del found[key]
            found |= {f"{key}'s {name}": part for name, part in function.parts.items()}
    for kind in KINDS.values():
        found |= kind.settings(source, definition, base)
    return found | {"tokenizer": definition.fingerprint, "encoder": VERSION}


def make_encoder(source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
    """`first` are some of the source's first records, from which the kind and the fields may be detected."""
    kind = kind_of(source, first)
    if problem := misfit(source, kind):
        raise TokenloomError(problem)
    # The encoder is pickled for workers, and needs neither of these.
    source = source.model_copy(update={"map": None, "records": None})
    return kind.encoder(_without_split(source), definition, base, first)


def kind_of(source: Source, first: list[Any]) -> Kind:
    return KINDS[source.kind] if source.kind else _detect(_without_split(source), first)


def lacks_tokenizer(source: Source, first: list[Any]) -> str | None:
    """For a recipe without a tokenizer: the remedy, unless these records bring their own tokens."""
    with contextlib.suppress(TokenloomError):
        if kind_of(source, first) is TOKENIZED:
            return None
    remedy = "Set tokenizer to bytes, a Hugging Face name or a file."
    has_ids = source.kind is None and any(map(TOKENIZED.matcher(source), first))
    return f"{remedy} To train on its input_ids, set kind: {TOKENIZED.name}." if has_ids else remedy


def _without_split(source: Source) -> Source:
    if SPLIT not in (source.fields or {}):
        return source
    fields = {role: spec for role, spec in (source.fields or {}).items() if role != SPLIT}
    return source.model_copy(update={"fields": fields or None})


def _keys(kind: Kind) -> frozenset[str]:
    return key_names(kind.key_groups, "encode", "rows")


def misfit(source: Source, kind: Kind) -> str | None:
    """A message about the first thing that the source sets and this kind would ignore."""
    for role in source.fields or {}:
        if role not in kind.roles and role != SPLIT:
            return f'fields: "{role}" means nothing to kind: {kind.name}. {nearest(role, [*kind.roles, SPLIT])}'
    for key in source.given():
        takers = [other.name for other in KINDS.values() if key in _keys(other)]
        if takers and kind.name not in takers:
            return f'"{key}" means nothing to kind: {kind.name}. Remove it, or set kind: {takers[0]}.'
    return None


def _detect(source: Source, first: list[Any]) -> Kind:
    possible = [kind for kind in KINDS.values() if misfit(source, kind) is None]
    if len(possible) == 1:
        return possible[0]
    # Where the keys fit no kind, the records say which one's complaint is to the point.
    matchers = {kind.name: kind.matcher(source) for kind in possible or KINDS.values()}
    seen: set[str] = set()
    for record in first:
        with contextlib.suppress(BadRecord):
            matching = {name for name, matches in matchers.items() if matches(record)}
            seen |= matching.difference(*(KINDS[name].wins_over for name in matching))
    if len(seen) > 1:
        seen.discard(TOKENIZED.name)
    if len(seen) > 1 and possible:
        raise TokenloomError(f"its records can be read as {' or as '.join(sorted(seen))}. Set kind to one of these.")
    if seen:
        return KINDS[min(seen)]
    with_roles = (kind for kind in KINDS.values() if set(kind.roles) & set(source.fields or ()))
    return possible[0] if possible else next(with_roles, PLAIN)
