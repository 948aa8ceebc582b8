"""The entry of kind: ids in the table of kinds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenloom.kinds import field_names
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.kind import Kind
from tokenloom.read.names import squashed
from tokenloom.recipe import Source
from tokenloom.tokenizer import Definition


class Ids(Kind):
    """Token ids as the records give them, of which labels or a mask may say which are trained."""

    name = "ids"
    roles = (*field_names.IDS, "weight")

    def matcher(self, source: Source) -> Callable[[Any], bool]:
        return lambda record: squashed("input_ids") in map(squashed, record)

    def encoder(self, source: Source, definition: Definition, base: Path, first: list[Any]) -> Encoder:
        from tokenloom.kinds.ids.encoder import IdsEncoder

        return IdsEncoder(source, definition, first)
