"""What is left of a user's tokenizer without the object: its size, its BOS and its EOS."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer
from tokenloom.tokenizer.definition import Definition

FAMILY = "user"
FILE = "description.json"


class Description(msgspec.Struct, frozen=True):
    """The one file that a store has of such a tokenizer."""

    key: str
    """Stands for the object's code and values, and for the files that they come from."""
    lineage: str
    """The same without source files and library versions, so an edit elsewhere in its script leaves it as it is."""
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    decodes: bool


class IdsOnlyTokenizer(Tokenizer):
    """Cannot encode, and decodes ids to their numbers."""

    releases_gil = False
    sizes_give_offsets = False
    decodes = False

    def __init__(self, definition: Definition, why: str = "a store holds no code") -> None:
        super().__init__(definition)
        self._why = why
        try:
            self._description = found = msgspec.json.decode(definition.files.get(FILE, b""), type=Description)
        except msgspec.DecodeError as error:
            raise TokenloomError(f"The {FILE} of {definition.name} is damaged ({error}). Copy it again.") from None
        self.vocab_size = found.vocab_size
        self.bos_id = found.bos_id
        self.eos_id = found.eos_id
        self.adds_bos = found.bos_id is not None
        self.wrap = (() if found.bos_id is None else (found.bos_id,), () if found.eos_id is None else (found.eos_id,))
        for role, number in (("bos", found.bos_id), ("eos", found.eos_id)):
            if number is not None:
                self.control_tokens[f"<|{role}|>"] = number
                self.named_tokens[f"{role}_token"] = f"<|{role}|>"

    def _absent(self) -> TokenloomError:
        return TokenloomError(
            f"This needs the tokenizer object {self.definition.name}, and {self._why}. Give it as the recipe's "
            "tokenizer."
        )

    def token_id(self, text: str) -> int | None:
        if text not in self.control_tokens:
            raise self._absent()
        return self.control_tokens[text]

    def lineage(self) -> tuple[str, dict[str, int]]:
        return self._description.lineage, {}

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        raise self._absent()

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        raise self._absent()

    def decode(self, ids: Sequence[int] | Array) -> str:
        return " ".join(map(str, np.asarray(ids, np.int64).tolist()))

    def token_bytes(self) -> NDArray[np.int32]:
        raise self._absent()

    def _find_cuts(self) -> None:
        return None
