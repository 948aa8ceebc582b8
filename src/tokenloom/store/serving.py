"""What a store records of how its documents were framed, so that a model can be served as it was trained."""

from typing import Any

import msgspec


class ChatTemplate(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chat template's text, and the form in which it takes messages."""

    text: str
    adapts: bool = False
    """Whether messages have to be brought into that form for it."""
    joins_blocks: bool = False
    blocks: bool = False
    string_arguments: bool = False
    null_content: bool = False
    closings: list[str] = []
    """If it leaves the last answer open: the texts that end one. The first is added."""
    call_closings: list[str] = []
    """The same for an answer with tool calls."""


class Serving(msgspec.Struct, frozen=True, omit_defaults=True):
    """The template of one source, what was added to its output, and the tokens that end its answers or texts."""

    stops: list[int] = []
    templates: dict[str, ChatTemplate] = {}
    """Under "default", and perhaps another under "tool_use"."""
    tokens: dict[str, str] = {}
    """The values of bos_token and its kin, as far as the templates use them."""
    arguments: dict[str, Any] = {}
    system: str | None = None
    bos: str = ""
    """Put before a conversation that does not start with it."""
    eos: str = ""
    """Put after a conversation that does not end with it."""
