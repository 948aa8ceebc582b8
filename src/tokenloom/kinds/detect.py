"""Chooses the encoder for a source: by `kind`, by the keys that only one kind takes, or by the first records."""

from pathlib import Path
from typing import Any

from tokenloom.errors import BadRecord, TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.kinds.chat import roles as chat_roles
from tokenloom.kinds.chat.choice import choose
from tokenloom.kinds.choices import roles
from tokenloom.kinds.choices.encoder import ChoicesEncoder
from tokenloom.kinds.encoder import VERSION, Encoder
from tokenloom.kinds.text import encoder as text_encoder
from tokenloom.recipe import Source
from tokenloom.recipe.keys import BATCH_KEYS, CHOICE_BATCH_KEYS, ORIGINS
from tokenloom.tokenizer import Definition
from tokenloom.user_code.function import UserFunction

SPLIT = "split"
SELECTION_KEYS = ("limit", "dedupe", "holdout", "sample", "max_validation")
_CONVERSATION_KEYS = ("template", "template_args", "date", "system", "loss", "images", "reasoning")
# For each kind: the roles that `fields` may name, and the source keys that not every kind takes.
_KINDS = {
    "text": (text_encoder.ROLES, ()),
    "chat": (
        tuple(role for role in chat_roles.ROLES if role != "rejected"),
        (*_CONVERSATION_KEYS, "per_turn", "holdout_by"),
    ),
    "pairs": (
        tuple(role for role in chat_roles.ROLES if role not in ("completion", "label", "reasoning")),
        _CONVERSATION_KEYS,
    ),
    "choices": (roles.ROLES, ("question", "choices", "answer_as", "state_dtype", "state_encoder", *CHOICE_BATCH_KEYS)),
}


def settings(source: Source, definition: Definition, base: Path) -> dict[str, Any]:
    """JSON for all but the input that decides what a shard holds. Reads no record and loads no tokenizer."""
    idle = {*BATCH_KEYS, *ORIGINS, *SELECTION_KEYS, "unknown_tokens"}
    given = {key: value for key, value in source.given().items() if key not in idle}
    if source.wrote("per_turn"):
        given["per_turn"] = source.per_turn
    if source.template is not None:
        given["template"] = digest(choose(source.template, definition, base).sources)
    if isinstance(source.state_encoder, UserFunction):
        del given["state_encoder"]
        given |= {f"state_encoder's {name}": part for name, part in source.state_encoder.parts.items()}
    if source.date is not None:
        given["date"] = source.date.isoformat()
    return given | {"tokenizer": definition.fingerprint, "encoder": VERSION}


def make_encoder(source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
    """`first` are some of the source's first records, from which the kind and the fields may be detected."""
    if SPLIT in (source.fields or {}):  # every kind has it, and no encoder reads it
        fields = {role: spec for role, spec in (source.fields or {}).items() if role != SPLIT}
        source = source.model_copy(update={"fields": fields or None})
    kind = source.kind or _detect(source, first)
    if misfit := _misfit(source, kind):
        raise TokenloomError(misfit)
    if kind == "text":
        return text_encoder.TextEncoder(source, definition, first)
    if kind == "choices":
        for key in {"bos", "eos"} & source.given().keys():
            raise TokenloomError(f'"{key}" means nothing to kind: choices, whose texts the tokenizer wraps. Remove it.')
        return ChoicesEncoder(source, definition, first)
    # Imported here, so that text does not pay for jinja2.
    from tokenloom.kinds.chat.encoder import ChatEncoder
    from tokenloom.kinds.pairs.encoder import PairsEncoder

    if kind == "pairs" and source.loss == "all":
        raise TokenloomError("loss: all would train the prompt of a pair. Use assistant or last.")
    encoder = (ChatEncoder if kind == "chat" else PairsEncoder)(source, definition, base, first)
    if kind == "pairs" and source.kind is None:
        encoder.notes.append("The records are read as pairs. To train on the chosen side alone, set kind: chat.")
    return encoder


def _misfit(source: Source, kind: str) -> str | None:
    """What the source sets that this kind would ignore."""
    known, keys = _KINDS[kind]
    for role in source.fields or {}:
        if role not in known:
            return f'fields: "{role}" means nothing to kind: {kind}. {nearest(role, [*known, SPLIT])}'
    for key in source.given():
        if key not in keys and (takers := [name for name, (_, own) in _KINDS.items() if key in own]):
            return f'"{key}" means nothing to kind: {kind}. Remove it, or set kind: {takers[0]}.'
    return None


def _detect(source: Source, first: list[Any]) -> str:
    possible = [kind for kind in _KINDS if _misfit(source, kind) is None]
    if len(possible) == 1:
        return possible[0]
    fields = {role: spec for role, spec in (source.fields or {}).items() if role in chat_roles.ROLES}
    finder = chat_roles.RoleFinder(fields)
    seen: set[str] = set()
    for record in first:
        try:
            found = finder.find(record)
        except BadRecord:
            continue
        listed = roles.find_roles(roles.lifted(record), {}, False)
        if "choices" in possible and listed.has_choices and listed.fields.keys() & {"question", "state"}:
            seen.add("choices")
        elif found.is_chat:
            seen.add("pairs" if found.is_pair and "pairs" in possible else "chat")
        # A table's only column is text, unless it spells a conversation.
        if text_encoder.guess_field(record) and "text" in possible and not (found.is_chat and len(record) == 1):
            seen.add("text")
    if len(seen) > 1:
        raise TokenloomError(f"its records can be read as {' or as '.join(sorted(seen))}. Set kind to one of these.")
    return next(iter(seen), possible[0] if possible else "chat" if fields else "text")
