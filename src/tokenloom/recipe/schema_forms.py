"""The forms in which a value may be written besides that of its type, as JSON Schema. Validators convert them."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenloom.recipe.phases import PERCENTAGE, STEP_RANGE

Schema = dict[str, Any]


def any_of(*choices: Schema) -> Schema:
    """One flat list of the distinct choices, from which editors complete best."""
    flat: list[Schema] = []
    for choice in choices:
        flat += [one for one in choice.get("anyOf", [choice]) if one not in flat]
    if {} in flat:
        return {}
    return flat[0] if len(flat) == 1 else {"anyOf": flat}


def list_of(item: Schema, length: int | None = None) -> Schema:
    return {"type": "array", "items": item} | ({"minItems": length, "maxItems": length} if length else {})


def one_or_list(item: Schema) -> Schema:
    return any_of(item, list_of(item) | {"minItems": 1})


def map_of(value: Schema) -> Schema:
    """A map whose keys the user chooses."""
    return {"type": "object", "additionalProperties": value}


def with_keys(keys: dict[str, Schema], required: Sequence[str] = ()) -> Schema:
    """A map of these keys and no others."""
    schema: Schema = {"type": "object", "properties": keys, "additionalProperties": False}
    return schema | ({"required": list(required)} if required else {})


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


NULL: Schema = {"type": "null"}
TEXT: Schema = {"type": "string"}
TEXTS = one_or_list(TEXT)
DATE = _matching("[0-9]{4}-[0-9]{2}-[0-9]{2}")
# tokenloom reads YAML 1.1, in which 300e9 is text. Editors read 1.2, in which 1_000 and yes are.
NUMBER_AS_TEXT = _matching(r"[0-9][0-9_]*(\.[0-9]+)?([eE][-+]?[0-9]+)?")
FLAG = any_of({"type": "boolean"}, _matching("yes|no|on|off"))

_STEP = any_of({"type": "integer", "minimum": 0}, NUMBER_AS_TEXT)
_PART = _matching(PERCENTAGE)
_RANGE = _matching(STEP_RANGE)
_FUNCTION = any_of(TEXT, with_keys({"function": TEXT, "args": map_of({}), "version": {}}, ["function"]))
_ENTRY = with_keys(
    {"file": TEXT, "line": {"type": "integer", "minimum": 1}, "source": any_of(TEXT, NULL)}, ["file", "line"]
) | {"additionalProperties": True}  # an entry may carry its reason
_EXCLUDED = any_of(one_or_list(any_of(TEXT, _ENTRY)), NULL)
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_COMPARISONS: Schema = {
    "type": "object",
    "patternProperties": {"^([=!<>]=|<|>)$": _SCALAR, "^(not )?in$": list_of(_SCALAR)},
    "additionalProperties": False,
    "minProperties": 1,
}
_CONDITIONS = map_of(any_of(_SCALAR, list_of(_SCALAR), _COMPARISONS))
_SPLITS: Schema = map_of(TEXTS) | {"propertyNames": {"not": {"enum": ["files", "format", "dtype"]}}}


def _also(*forms: Schema) -> Callable[[Schema], Schema]:
    return lambda typed: any_of(typed, *forms)


def _only(*forms: Schema) -> Callable[[Schema], Schema]:
    return lambda _: any_of(*forms)


def _keep(typed: Schema) -> Schema:
    columns = next(choice for choice in typed["anyOf"] if choice != NULL)
    return any_of(TEXT, list_of(TEXT), map_of(any_of(TEXT, columns["additionalProperties"])))


def _in_order(typed: Schema) -> Schema:
    """A map whose keys are all required may be a list of their values."""
    tokens = next(choice for choice in typed["anyOf"] if choice != NULL)
    if not (names := tokens.get("required")):
        return typed
    return any_of(typed, list_of(tokens["properties"][names[0]], len(names)))


FORMS: dict[str, Callable[[Schema], Schema]] = {
    "tokenizer": _only(TEXT),
    "skip_steps": _only(_RANGE, list_of(any_of(_STEP, _RANGE, list_of(_STEP, 2)))),
    "phases.from": _only(_PART, NULL),
    "phases.ramp": _only(_STEP, _PART),
    "phases.exclude": _only(_EXCLUDED),
    "encoder": _also(TEXT),
    "encoder.model": _only(TEXT),
    "encoder.of": lambda typed: any_of(typed["items"], typed),
    "decontaminate.against": _only(TEXTS),
    "decontaminate.fields": _also(TEXT, map_of(TEXT)),
    "sources.records": _only(list_of({}), map_of({})),
    "sources.tokens": _also(TEXTS, _SPLITS),
    "sources.fields": _only(map_of(any_of(TEXTS, NULL))),
    "sources.keep": _keep,
    "sources.where": _only(_CONDITIONS),
    "sources.select": _only(_CONDITIONS),
    "sources.map": _only(_FUNCTION, list_of(_FUNCTION)),
    "sources.state_encoder": _only(_FUNCTION),
    "sources.labels": _only(map_of(TEXT), list_of(TEXT)),
    "sources.dedupe": _also({"enum": ["near"]}),
    "sources.dedupe_against": _only(TEXTS),
    "sources.holdout": _also({"type": "integer", "minimum": 2}),
    "sources.exclude": _only(_EXCLUDED),
    "sources.objective.tokens": _in_order,
}
"""By the path of a key: from the schema of its type to that of all its forms."""
