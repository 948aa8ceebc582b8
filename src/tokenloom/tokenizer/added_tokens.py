"""Extends a tokenizer by the control tokens that the recipe key `add_tokens` lists."""

import json
from collections.abc import Container, Sequence

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer.base import Tokenizer
from tokenloom.tokenizer.definition import Definition, json_file
from tokenloom.tokenizer.families import load
from tokenloom.tokenizer.pipeline import AddedToken
from tokenloom.tokenizer.transformers_format import as_huggingface

# Where the settings of each family list these tokens, so that a store knows them without its recipe.
_KEY = "add_tokens"
_SETTINGS = {"huggingface": "tokenizer_config.json", "tiktoken": "settings.json"}


def with_tokens(definition: Definition | None, tokens: Sequence[str]) -> Definition | None:
    """The tokenizer in which these are control tokens. New ones get the ids after its last, in the order given."""
    if not tokens:
        return definition
    if definition is None:
        raise TokenloomError("add_tokens needs a tokenizer to add them to. Set tokenizer.")
    tokenizer = load(definition)
    if definition.family == "tiktoken":
        return _extended_tiktoken(tokenizer, tokens)
    try:
        tokenizer = as_huggingface(tokenizer)
    except TokenloomError as error:
        raise TokenloomError(f"add_tokens: {error}") from None
    added = {token.content: token for token in tokenizer.added_tokens()}
    for token, number in _new_ids(tokenizer, tokens, added).items():
        added[token] = AddedToken(number, token)
    for token in tokens:
        added[token] = msgspec.structs.replace(added[token], special=True)
    config = json.loads(tokenizer.definition.files["tokenizer_config.json"]) | {_KEY: list(tokens)}
    files = {"tokenizer.json": tokenizer.to_json(list(added.values())), "tokenizer_config.json": json_file(config)}
    return type(definition).of("huggingface", definition.name, files)


def ids_of_added(tokenizer: Tokenizer) -> set[int]:
    """The ids of the tokens that `add_tokens` listed."""
    definition = tokenizer.definition
    settings = json.loads(definition.files[_SETTINGS[definition.family]]) if definition.family in _SETTINGS else {}
    return {tokenizer.control_tokens[token] for token in settings.get(_KEY, ())}


def _extended_tiktoken(tokenizer: Tokenizer, tokens: Sequence[str]) -> Definition:
    definition = tokenizer.definition
    controls = tokenizer.control_tokens | _new_ids(tokenizer, tokens, tokenizer.control_tokens)
    settings = json.loads(definition.files["settings.json"]) | {"special_tokens": controls, _KEY: list(tokens)}
    return Definition.of("tiktoken", definition.name, definition.files | {"settings.json": json_file(settings)})


def _new_ids(tokenizer: Tokenizer, tokens: Sequence[str], known: Container[str]) -> dict[str, int]:
    """The ids of the tokens that are not `known` as added ones. Raises for one that ordinary text is encoded with."""
    new = [token for token in tokens if token not in known]
    for token in new:
        if (number := tokenizer.token_id(token)) is not None:
            raise TokenloomError(
                f"add_tokens: {token!r} is an ordinary token of {tokenizer.definition.name} already (id {number}), "
                "so text could not be told from it. Remove it, or spell it another way, such as <|name|>."
            )
    return {token: number for number, token in enumerate(new, tokenizer.vocab_size)}
