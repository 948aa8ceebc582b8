"""The entry of kind: chat in the table of kinds."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tokenloom.arrays import Array
from tokenloom.hashing import digest
from tokenloom.kinds import field_names
from tokenloom.kinds.chat.keys import ChatKeys, ChatSource, ConversationKeys
from tokenloom.kinds.chat.template_source import find_template
from tokenloom.kinds.content import Content
from tokenloom.kinds.display import Display
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.recipe import Source
from tokenloom.recipe.key_groups import KeyGroup
from tokenloom.store.serving import Serving
from tokenloom.store.shard import Shard
from tokenloom.tokenizer import Definition, load

if TYPE_CHECKING:
    from tokenloom.kinds.chat.roles import RoleFinder


class ChatDisplay(Display):
    """Rows of tokens, whose documents are conversations."""

    documents = "conversations"


class Chat(Kind):
    """Conversations in a chat template, of which the assistant's turns are trained."""

    name = "chat"
    roles = tuple(role for role in field_names.CHAT if role != "rejected")
    key_groups: ClassVar[tuple[type[KeyGroup], ...]] = (ConversationKeys, ChatKeys)
    display = ChatDisplay()
    has_turns = True

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        finder = role_finder(source)
        return lambda record: finder.find(record).is_chat

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.chat.encoder import ChatEncoder

        return ChatEncoder(ChatSource.read(source), definition, base, first)

    def settings(self, source: Source, definition: Definition, base: Path) -> dict[str, Any]:
        keys = ChatSource.read(source)
        found: dict[str, Any] = {}
        if keys.wrote("per_turn"):  # false is not the same as leaving it out
            found["per_turn"] = keys.per_turn
        if keys.overflow == "turns":
            found["answer_ends"] = True
        if keys.template is not None:
            found["template"] = digest(find_template(keys.template, definition, base).sources)
        if keys.date is not None:
            found["date"] = keys.date.isoformat()
        return found

    def ungrouping_key(self, source: Source) -> str | None:
        return "holdout_by: conversation" if ConversationKeys.read(source).holdout_by == "prompt" else None

    def compact(self, shard: Shard, kept: Array) -> dict[str, Array]:
        from tokenloom.kinds import own_spans

        return own_spans.compact(shard, kept)

    def content(self, shard: Shard, shared: bool) -> Content:
        from tokenloom.kinds import own_spans

        if shared:
            return super().content(shard, shared)
        spans, edges = own_spans.read(shard)
        return Content(spans + np.repeat(shard.checked("offsets")[:-1], np.diff(edges))[:, None], edges)

    def templates(self, source: Source, definition: Definition, base: Path) -> tuple[str, dict[str, str]]:
        chosen = find_template(ConversationKeys.read(source).template, definition, base)
        return chosen.name, chosen.sources

    def serving(self, source: Source, definition: Definition, base: Path) -> Serving:
        from tokenloom.kinds.chat.serving import describe

        return describe(ChatSource.read(source), load(definition), base)


def role_finder(source: Source) -> "RoleFinder":
    """Finds the parts of a conversation in a record, by those of the source's `fields` that name such a part."""
    from tokenloom.kinds.chat.roles import RoleFinder

    return RoleFinder({role: spec for role, spec in (source.fields or {}).items() if role in field_names.CHAT})
