"""Chooses the encoder for a source."""

from pathlib import Path
from typing import Any

from tokenloom.encode import text
from tokenloom.encode.base import VERSION, Encoder
from tokenloom.errors import TokenloomError, nearest
from tokenloom.recipe import Source
from tokenloom.recipe.keys import BATCH_KEYS, ORIGINS
from tokenloom.tokenizer import Definition

SELECTION_KEYS = ("limit", "dedupe", "holdout", "sample", "max_validation")


def settings(source: Source, definition: Definition, base: Path) -> dict[str, Any]:
    """JSON for all but the input that decides what a shard holds. Reads no record and loads no tokenizer."""
    given = {key: value for key, value in source.given().items() if key not in {*BATCH_KEYS, *ORIGINS, *SELECTION_KEYS}}
    return given | {"tokenizer": definition.fingerprint, "encoder": VERSION}


def make_encoder(source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
    """`first` are some of the source's first records, from which the kind and the fields may be detected."""
    _check_roles(source, "text", text.ROLES)
    return text.TextEncoder(source, definition, first)


def _check_roles(source: Source, kind: str, roles: tuple[str, ...]) -> None:
    for role in source.fields or {}:
        if role not in roles:
            raise TokenloomError(f'fields: "{role}" means nothing to kind: {kind}. {nearest(role, roles)}')
