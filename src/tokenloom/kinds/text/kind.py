"""The entry of kind: text in the table of kinds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.recipe import Source
from tokenloom.tokenizer import Definition


class Text(Kind):
    """Plain documents, of which every token is trained."""

    name = "text"
    roles = ("text", "weight")
    default_layout = "concat"
    default_overflow = "split"

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        from tokenloom.kinds.chat.kind import Chat
        from tokenloom.kinds.text.encoder import guess_field

        is_chat = Chat().matcher(source)
        # A table's only column is text, unless it spells a conversation.
        return lambda record: bool(guess_field(record)) and not (len(record) == 1 and is_chat(record))

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.text.encoder import TextEncoder

        return TextEncoder(source, definition, first)
