"""Writes a chat template, with all that a recipe adds to it, as one that needs only transformers."""

from tokenloom.store.serving import ChatTemplate, Serving

_DEFAULT_SYSTEM = """\
{%- if not messages or messages[0].role not in ("system", "developer") %}
    {%- set messages = [{"role": "system", "content": SYSTEM}] + messages | list %}
{%- endif %}
"""
# Does what `Template.adapt` does, to messages whose content is a text, a list of blocks or None.
_ADAPT = """\
{%- set adapted = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
    {%- set text = message.content or "" %}
    {%- set adapted.calls = [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set arguments = call.function.arguments %}
        {%- set function = {"name": call.function.name, "arguments": ARGUMENTS} %}
        {%- set adapted.calls = adapted.calls + [dict(call, function=function)] %}
    {%- endfor %}
    {%- set message = dict(message, tool_calls=adapted.calls) if adapted.calls else message %}
    {%- set adapted.messages = adapted.messages + [dict(message, content=CONTENT)] %}
{%- endfor %}
{%- set messages = adapted.messages %}
"""


def standalone(template: ChatTemplate, serving: Serving, named_tokens: dict[str, str]) -> str:
    """The template with all that tokenloom does around it. One that needs nothing stays as it is.

    `named_tokens` are those that transformers will pass to it. Values are written by `repr`, which Jinja reads.
    """
    lines = [
        f"{{%- set {name} = {value!r} %}}\n"
        for name, value in sorted(serving.tokens.items())
        if named_tokens.get(name) != value and name.isidentifier()
    ]
    lines += [
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in sorted(serving.arguments.items())
        if name.isidentifier()
    ]
    if serving.system:
        lines.append(_DEFAULT_SYSTEM.replace("SYSTEM", repr(serving.system)))
    if template.adapts:
        content = "text"
        if template.blocks:
            content = '([{"type": "text", "text": text}] if text is string else text)'
        elif template.joins_blocks:
            content = '(text if text is string else text | map(attribute="text") | join)'
        if template.null_content:
            content = f"none if adapted.calls and not text else {content}"
        as_text = "arguments if arguments is string else arguments | tojson"
        arguments = as_text if template.string_arguments else "arguments"
        lines.append(_ADAPT.replace("CONTENT", content).replace("ARGUMENTS", arguments))
    return "".join(lines) + _framed(template, serving)


def _framed(template: ChatTemplate, serving: Serving) -> str:
    """The template's text, with the BOS, the last stop and the EOS added where its output lacks them."""
    if not (serving.bos or serving.eos or template.closings):
        return template.text
    body = template.text.removesuffix("\n")  # Jinja drops the last line break of a template
    lines = [f"{{%- set rendered %}}\n{body}{{%+ endset %}}"]
    if template.closings:
        closings = f"{tuple(template.call_closings)!r} if messages[-1].tool_calls else {tuple(template.closings)!r}"
        lines += [
            f"{{%- set closings = {closings} %}}",
            '{%- if not add_generation_prompt and messages[-1].role == "assistant" %}',
            "    {%- set rendered = rendered if rendered.endswith(closings) else rendered + closings[0] %}",
            "{%- endif %}",
        ]
    if serving.bos:
        lines.append(f"{{{{- {serving.bos!r} if not rendered.startswith({serving.bos!r}) }}}}")
    lines.append("{{- rendered }}")
    if serving.eos:
        lines.append(f"{{{{- {serving.eos!r} if not (add_generation_prompt or rendered.endswith({serving.eos!r})) }}}}")
    return "\n".join(lines)
