"""Conversations for any template. Each word that only the assistant says starts with Q, and each other with Z."""

from chat_reference import chat

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Zcity"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Zdescription", "parameters": _CITY}}
    for name in ("weather", "clock")
]


def calls(content, *names):
    listed = [
        {"id": f"{name:0<9}", "type": "function", "function": {"name": name, "arguments": {"city": f"Qfor{name}"}}}
        for name in names
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def result(name):
    return {"role": "tool", "content": f"Zfrom{name}", "name": name, "tool_call_id": f"{name:0<9}"}


def thinks(thought, content):
    return {"role": "assistant", "content": content, "reasoning_content": thought, "thinking": thought}


def _record(*turns, **more):
    return {"messages": chat(*turns), **more}


CASES = {
    "plain": _record("u:Zone", "a:Qone is it.", "u:Ztwo", "a:Qtwo", "u:Zthree?", "a:Qthree!"),
    "single": _record("u:Zone", "a:Qone"),
    "system": _record("s:Zsystem", "u:Zone", "a:Qone", "u:Ztwo", "a:Qtwo"),
    "unanswered": _record("u:Zone", "a:Qone", "u:Ztwo"),
    "spaces": _record("s: Zsystem\n", "u:\n Zone \n", "a: \nQone\n\n", "u:\tZtwo  ", "a:\n\nQtwo "),
    "non-ascii": _record("u:Zé 中文 🙂", "a:Qü 日本語 🙂", "u:Ж Ztwo", "a:🙂 Qtwo é"),
    "empty answer": _record("u:Zone", "a:", "u:Ztwo", "a:Qtwo"),
    "empty question": _record("u:", "a:Qone", "u:Ztwo", "a:Qtwo"),
    "empty system": _record("s:", "u:Zone", "a:Qone"),
    "echo": _record("u:Zone assistant", "a:assistant", "u:Ztwo", "a:n", "u:Zthree", "a:user", "u:Zfour", "a:Qfour"),
    "two answers": _record("u:Zone", "a:Qone", "a:Qtwo", "u:Ztwo", "a:Qthree"),
    "answer, call": _record("u:Zone", "a:Qone", calls("", "weather"), result("weather"), "a:Qtwo", tools=TOOLS),
    "two questions": _record("u:Zone", "u:Ztwo", "a:Qone"),
    "answer first": _record("a:Qone", "u:Zone", "a:Qtwo"),
    "system, answer": _record("s:Zsystem", "a:Qone", "u:Zone", "a:Qtwo"),
    "late system": _record("u:Zone", "a:Qone", "s:Zsystem", "u:Ztwo", "a:Qtwo"),
    "reasoning": _record("u:Zone", "a:Qone", "u:Ztwo", thinks("Qthought", "Qtwo")),
    "early reasoning": _record("u:Zone", thinks("Qearly", "Qone"), "u:Ztwo", thinks("Qthought", "Qtwo")),
    "inline reasoning": _record("u:Zone", "a:<think>\nQthought\n</think>\n\nQone"),
    "tools unused": _record("s:Zsystem", "u:Zone", "a:Qone", tools=TOOLS),
    "call": _record("u:Zone", calls("", "weather"), result("weather"), "a:Qone", "u:Ztwo", "a:Qtwo", tools=TOOLS),
    "call last": _record("u:Zone", calls("", "weather"), tools=TOOLS),
    "call with text": _record("u:Zone", calls("Qtext", "weather"), result("weather"), "a:Qone", tools=TOOLS),
    "parallel calls": _record(
        "u:Zone", calls("", "weather", "clock"), result("weather"), result("clock"), "a:Qone", tools=TOOLS
    ),
    "chained calls": _record(
        "u:Zone", calls("", "weather"), result("weather"), calls("", "clock"), result("clock"), "a:Qone", tools=TOOLS
    ),
}
