"""The JSON Schema of a recipe file, by which an editor completes, explains and checks its keys.

Types and ranges come from the models, and the short forms from schema_forms.py. descriptions.json has the text of
docs/reference/recipe.md for each key. Whether keys fit together is checked only when a recipe is loaded.
"""

import datetime
import json
import types
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenloom.recipe import schema_forms as forms
from tokenloom.recipe.decontaminate_keys import AgainstKeys
from tokenloom.recipe.key_groups import Keys, kind_names, objective_keys
from tokenloom.recipe.keys import Recipe
from tokenloom.recipe.schema_forms import NULL, TEXT, Schema, any_of, list_of, map_of, one_or_list, with_keys
from tokenloom.recipe.source import Source

_SAME_KEYS = {
    "phases.exclude": "sources.exclude",
    "sources.decontaminate": "decontaminate",
    "sources.state_encoder": "sources.map",
}
"""Maps that have the keys of another, where those are described."""
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_PLAIN: dict[Any, Schema] = {str: TEXT, bool: forms.FLAG, datetime.date: forms.DATE, type(None): NULL, Any: {}}


def recipe_schema() -> Schema:
    """In draft 7, which editors support best. No key is required at the top, since `extends` may bring any."""
    descriptions = json.loads(resources.files(__package__).joinpath("descriptions.json").read_bytes())
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tokenloom recipe"}
    return head | _described(bare_schema(), descriptions)


def bare_schema() -> Schema:
    """The schema without its descriptions."""
    return with_keys({"extends": any_of(TEXT, NULL)} | _removable(_keys(Recipe, "")))


def key_paths(schema: Schema, path: str = "") -> Iterable[tuple[str, Schema]]:
    """Each key in the schema with its path, which has no list positions or chosen names: `sources.crop.probability`."""
    for name, value in schema.get("properties", {}).items():
        yield _joined(path, name), value
        yield from key_paths(value, _joined(path, name))
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from key_paths(inner, path)


def _described(schema: Schema, descriptions: dict[str, str]) -> Schema:
    schema = json.loads(json.dumps(schema))  # a copy in which no two keys share a value
    for path, value in key_paths(schema):
        if path in descriptions:
            value["description"] = descriptions[path]
            value["markdownDescription"] = descriptions[path]  # VS Code shows this one formatted
    return schema


def _joined(path: str, name: str) -> str:
    return f"{_SAME_KEYS.get(path, path)}.{name}" if path else name


def _removable(keys: dict[str, Schema]) -> dict[str, Schema]:
    """Under `extends`, null removes an inherited key."""
    return {name: any_of(value, NULL) for name, value in keys.items()}


def _keys(model: type[Keys], path: str) -> dict[str, Schema]:
    return {name: _key(field, _joined(path, name)) for name, field in model.all_fields().items()}


def _model(model: type[Keys], path: str) -> Schema:
    required = [name for name, field in model.all_fields().items() if field.is_required()]
    return with_keys(_keys(model, path), required)


def _key(field: FieldInfo, path: str) -> Schema:
    """All that may be written as the value of one key."""
    if path in _BUILT:
        return _BUILT[path](path)
    long_form = _value(field.annotation, field.metadata, path)
    return forms.FORMS[path](long_form) if path in forms.FORMS else long_form


def _value(annotation: Any, constraints: Sequence[Any], path: str) -> Schema:
    """The schema of a type, without the forms that its validators convert."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        return _value(parts[0], [*parts[1:], *constraints], path)
    if origin in (Union, types.UnionType):
        return any_of(*(_value(part, constraints, path) for part in parts))
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (list, tuple, frozenset):
        return list_of(_value(parts[0], (), path)) | _limits(constraints, {"min_length": "minItems"})
    if origin is dict:
        return map_of(_value(parts[1], (), path))
    if annotation in (int, float):
        number = {"type": "integer" if annotation is int else "number"} | _limits(constraints, _BOUNDS)
        return any_of(number, forms.NUMBER_AS_TEXT)
    if annotation in _PLAIN:
        return _PLAIN[annotation]
    return _model(annotation, path)


def _limits(constraints: Iterable[Any], keywords: dict[str, str]) -> Schema:
    """pydantic's constraints under the schema's keywords. A later one replaces an earlier, as it does there."""
    found: Schema = {}
    for constraint in constraints:
        if isinstance(constraint, FieldInfo):
            found |= _limits(constraint.metadata, keywords)
        else:
            found |= {word: getattr(constraint, name) for name, word in keywords.items() if hasattr(constraint, name)}
    return found


def _sources(path: str) -> Schema:
    source = with_keys(_removable(_keys(Source, path)))
    return any_of(forms.TEXTS, map_of(any_of(forms.TEXTS, source, NULL)))


def _objective(path: str) -> Schema:
    objectives = objective_keys()
    maps = [with_keys({"name": {"enum": [name]}} | _keys(keys, path), ["name"]) for name, keys in objectives.items()]
    return any_of({"enum": list(objectives)}, *maps)


def _decontaminate(path: str) -> Schema:
    return any_of(one_or_list(any_of(TEXT, _model(AgainstKeys, path))), {"enum": [False]})


# The keys whose values come from a table, or from a model that their type does not name.
_BUILT: dict[str, Callable[[str], Schema]] = {
    "sources": _sources,
    "sources.kind": lambda _: {"enum": kind_names()},
    "sources.objective": _objective,
    "sources.decontaminate": _decontaminate,
    "decontaminate": _decontaminate,
}
