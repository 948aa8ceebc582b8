"""Describes how a source renders conversations, for its store to record."""

from pathlib import Path

from tokenloom.errors import BadRecord
from tokenloom.kinds.chat.keys import ChatSource
from tokenloom.kinds.chat.messages import Conversation
from tokenloom.kinds.chat.renderer import Renderer
from tokenloom.kinds.chat.template import Template
from tokenloom.kinds.chat.template_probe import TurnFormat, is_tag
from tokenloom.kinds.chat.template_source import builtin
from tokenloom.kinds.encoder import frame_token
from tokenloom.store.serving import ChatTemplate, Serving
from tokenloom.tokenizer import Tokenizer

_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"key": "probevalue"}}}


def describe(source: ChatSource, tokenizer: Tokenizer, base: Path) -> Serving:
    """What the source's keys and its template make of a conversation."""
    renderer = Renderer(source, tokenizer, base)
    bos, eos = (
        frame_token(key, choice, tokenizer) if renderer.plain or choice is not None else None
        for key, choice in (("bos", source.bos), ("eos", source.eos))
    )
    eos = tokenizer.eos_id if renderer.needs_eos else eos
    stops = [] if eos is None else [eos]
    if renderer.plain:
        return Serving(stops=stops)
    formats = renderer.turn_formats
    # Only the stop of the last answer counts. gpt-oss also writes that of earlier ones after its reasoning.
    endings = [stop for stop in formats["default"].stops[-1:] if is_tag(stop) or stop in tokenizer.control_tokens]
    endings += [stop for one in formats.values() for stop in one.call_stops if stop in tokenizer.control_tokens]
    stops = [number for number in map(tokenizer.token_id, endings) if number is not None] + stops
    arguments = source.template_args or {}
    used = "".join(one.template.source for one in formats.values())
    variables = formats["default"].template.variables
    tokens = {name: value for name, value in variables.items() if name.endswith("_token") and name in used}
    if "eos_token" in used:
        tokens.setdefault("eos_token", "")  # the saved tokenizer has one, even if this has none
    return Serving(
        stops=list(dict.fromkeys(stops)),
        templates={use: _template(one, renderer.closes_last_turn) for use, one in formats.items()},
        tokens={name: str(value) for name, value in tokens.items()},
        arguments={name: value for name, value in arguments.items() if name in used and name not in tokens},
        system=source.system or None,
        bos="" if bos is None else tokenizer.decode([bos]),
        eos="" if eos is None else tokenizer.decode([eos]),
    )


def _template(turn_format: TurnFormat, closes_last_turn: bool) -> ChatTemplate:
    template = turn_format.template
    is_builtin = template.source == builtin().sources["default"]
    has_own_form = template.blocks or template.string_arguments or template.null_content
    return ChatTemplate(
        template.source,
        adapts=is_builtin or has_own_form or _minds_null_content(template),
        joins_blocks=is_builtin,
        blocks=template.blocks,
        string_arguments=template.string_arguments,
        null_content=template.null_content,
        closings=list(turn_format.stops) if closes_last_turn else [],
        call_closings=list(turn_format.call_stops or turn_format.stops) if closes_last_turn else [],
    )


def _minds_null_content(template: Template) -> bool:
    """Whether it treats a call with None for content, as callers send it, unlike one with "", as it is trained."""
    texts = []
    for content in ("", None):
        call = {"role": "assistant", "content": content, "tool_calls": [_CALL]}
        try:
            texts.append(template.render(Conversation([{"role": "user", "content": "Probe"}, call], [False, False])))
        except BadRecord:
            texts.append("")
    return "probevalue" in texts[0] and texts[0] != texts[1]
