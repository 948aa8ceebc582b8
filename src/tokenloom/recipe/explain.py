"""Turns pydantic's list of problems into one sentence."""

from typing import Any

from pydantic import ValidationError

from tokenloom.errors import without_secrets


def explain(error: ValidationError, keys: dict[str, Any]) -> str:
    """The first mistake as one sentence. A value that fits no member of a union is reported once, with all of them."""
    found = [(_place(problem["loc"], problem["type"], keys), problem) for problem in error.errors()]
    # A mistake inside a map says more than that the map is no number.
    place, first = next((one for one in found if one[0].startswith(f"{found[0][0]}.")), found[0])
    prefix = f"{place}: " if place else ""
    if first["type"] == "value_error":
        text = str(first["ctx"]["error"])
        return prefix + text + ("" if text[-1] in ".?" else ".")
    if first["type"] == "missing":
        return f"{prefix}this key is required. Add it."
    # A number that is out of range is not also told that it could be a map.
    found = [(at, problem) for at, problem in found if problem["type"] != "model_type" or problem is first]
    wishes = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for at, problem in found if at == place)
    wish = ", or ".join(w.split(" or instance of")[0].split(", unable to")[0] for w in wishes)
    verb = "should be " if first["msg"].startswith("Input should be ") else ""
    return f"{prefix}{verb}{wish} (got {without_secrets(repr(first['input'])):.80})."


def _place(steps: tuple[int | str, ...], problem: str, value: Any) -> str:
    """The dotted path to a value, without the names that pydantic adds for the members of a union."""
    path = []
    for step in steps:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list | tuple) and isinstance(step, int)):
            value = value[step]  # type: ignore[index]
            path.append(str(step))
    return ".".join([*path, str(steps[-1])] if problem == "missing" else path)
