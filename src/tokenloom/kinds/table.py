"""The table of kinds. Where the records fit none, the first that takes the source's keys is assumed."""

from tokenloom.errors import TokenloomError
from tokenloom.kinds.chat.kind import Chat
from tokenloom.kinds.choices.kind import Choices
from tokenloom.kinds.ids.kind import Ids
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.pairs.kind import Pairs
from tokenloom.kinds.prompts.kind import Prompts
from tokenloom.kinds.text.kind import Text

KINDS: dict[str, Kind] = {
    "text": Text(),
    "chat": Chat(),
    "pairs": Pairs(),
    "choices": Choices(),
    "ids": Ids(),
    "prompts": Prompts(),
}
PLAIN = KINDS["text"]
"""The kind of tokens that came without records: synthetic ones, and other tools' files."""
TOKENIZED = KINDS["ids"]
"""The kind of records that bring their own tokens. It needs no tokenizer, and is detected only where no other fits."""


def kind_named(name: str) -> Kind:
    """For the name that a store records."""
    if name not in KINDS:
        raise TokenloomError(f"A store has kind: {name!r:.40}, which this version does not know. Upgrade tokenloom.")
    return KINDS[name]


def kind_of_batches(batches: str) -> Kind:
    """The first kind whose batches have this name."""
    return next(kind for kind in KINDS.values() if kind.batches == batches)
