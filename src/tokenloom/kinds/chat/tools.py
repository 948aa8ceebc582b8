"""Normalizes tool schemas, tool calls and tool results to the OpenAI form that chat templates take."""

import re
from typing import Any

from tokenloom.errors import BadRecord, printable
from tokenloom.kinds.chat.json_values import decoded, decoded_list
from tokenloom.read.names import squashed

_ARGUMENT_KEYS = (
    "arguments",
    "parameters",
    "input",
    "args",
    "kwargs",
    "params",
    "toolinput",
    "toolargs",
    "toolarguments",
)
_NAME_KEYS = ("name", "toolname", "functionname")
_CALL_KEYS = frozenset({*_ARGUMENT_KEYS, *_NAME_KEYS, "id", "callid", "toolcallid", "type", "index", "status"})
_SCHEMA_KEYS = ("inputschema", "parametersjsonschema", "argsschema")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def read_tools(given: Any) -> list[Any] | None:
    """A record's tool schemas, or None. Bare function schemas are wrapped as OpenAI and transformers wrap them."""
    if given is None or (isinstance(given, str) and given.strip().lower() in ("", "none")):
        return None
    tools = [decoded(tool, "a tool") for tool in decoded_list(given, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("the tools are not objects. Give a list of JSON schemas.")
    return [_wrapped_tool(inner) for tool in tools for inner in _declared_functions(tool)] or None


def _declared_functions(tool: dict[str, Any]) -> list[Any]:
    """The functions that one tool declares. Gemini lists several in one."""
    inner = tool.get("functionDeclarations") or tool.get("function_declarations")
    return inner if isinstance(inner, list) and all(isinstance(item, dict) for item in inner) else [tool]


def _wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool | {"function": _with_parameters(tool["function"])} if isinstance(tool["function"], dict) else tool
    if "name" not in tool:
        return tool
    return {"type": "function", "function": _with_parameters({key: tool[key] for key in tool if key != "type"})}


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Renames `input_schema` and its kin to `parameters`."""
    if "parameters" in function:
        return function
    return {"parameters" if squashed(key) in _SCHEMA_KEYS else key: value for key, value in function.items()}


def lists_tools(text: str, tools: list[Any]) -> bool:
    """Whether a system prompt already has the schema of each tool, and not just its name."""
    for tool in tools:
        name = (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name")
        if not isinstance(name, str) or name not in text:
            return False
        opening = rf"""["']name["']\s*:\s*["']{re.escape(name)}["']"""
        others = r"""["'](?:description|parameters|input_schema)["']"""
        if not re.search(rf"{opening}\s*,\s*{others}|{others}[^\n]{{0,2000}}?,\s*{opening}", text):
            return False
    return True


def read_call(given: Any, where: str) -> dict[str, Any]:
    """One tool call as {"type": "function", "function": {"name": ..., "arguments": ...}}, with its id if any."""
    given = decoded(given, f"a call in {where}")
    function = given.get("function", given) if isinstance(given, dict) else None
    keys = {squashed(key): value for key, value in function.items()} if isinstance(function, dict) else {}
    name = next((keys[key] for key in _NAME_KEYS if isinstance(keys.get(key), str)), None)
    if name is None:
        raise BadRecord(f'a tool call in {where} has no name. Write it as {{"name": ..., "arguments": ...}}.')
    arguments: Any = next((keys[key] for key in _ARGUMENT_KEYS if keys.get(key)), {})
    if keys.keys().isdisjoint(_ARGUMENT_KEYS):
        for key, value in (given | function).items():
            if value and key != "function" and squashed(key) not in _CALL_KEYS:
                raise BadRecord(
                    f'a tool call in {where} has "{printable(str(key)[:40])}" and no "arguments", so it would be '
                    'trained with none. Write it as {"name": ..., "arguments": ...}.'
                )
    call = {"name": name, "arguments": decoded(arguments, f"the arguments of a call in {where}")}
    return ({"id": given["id"]} if given.get("id") else {}) | {"type": "function", "function": call}


def calls_in(content: Any, where: str) -> tuple[str, list[Any]]:
    """Splits the content of a message with the role `function_call` into its <think> block and its calls."""
    thought = ""
    if isinstance(content, str):
        if found := _THOUGHT.match(content):
            thought = found[0].strip()
            content = content[found.end() :]
        if tagged := tag_contents("tool_call", content):
            return thought, [call for text in tagged for call in decoded_list(text, f"the call in {where}")]
    return thought, decoded_list(content, f"the call in {where}")


def tag_contents(tag: str, text: str) -> list[str]:
    """The text within each <tag>...</tag>. Empty unless `text` starts and ends with these tags."""
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    text = text.strip()
    if not (text.startswith(opening) and text.endswith(closing)):
        return []
    inner = text[len(opening) : -len(closing)]
    return [part.strip() for part in re.split(rf"{re.escape(closing)}\s*{re.escape(opening)}", inner)]
