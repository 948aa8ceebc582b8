"""What an objective needs to know about a source's tokens: ids by name, control tokens, and its own BOS and EOS."""

import collections
import functools
from typing import Annotated

import numpy as np
from pydantic import Field, StrictInt, StrictStr

from tokenloom.arrays import Ints
from tokenloom.errors import TokenloomError
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.vocabulary import Vocabulary

Token = Annotated[StrictInt, Field(ge=0, lt=1 << 32)] | StrictStr
"""A token in a recipe: its id, or its text as the vocabulary spells it."""
_DOCUMENTS_SEEN = 5


class SourceTokens:
    """The vocabulary of one source. `tokenizer` is None where the recipe and its stores name none."""

    def __init__(self, vocabulary: Vocabulary, index: DocumentIndex) -> None:
        self._vocabulary = vocabulary
        self._index = index
        self.size = vocabulary.size
        self.eos_id = vocabulary.eos_id
        self.tokenizer = vocabulary.load() if vocabulary.has_tokenizer else None

    def find(self, text: str) -> int | None:
        """The id of the token that is spelled this way, if there is one."""
        return None if self.tokenizer is None else self.tokenizer.token_id(text)

    def named(self, role: str) -> int | None:
        """The id that the tokenizer has for a role such as "mask", if it has one."""
        text = None if self.tokenizer is None else self.tokenizer.named_tokens.get(f"{role}_token")
        return None if text is None else self.find(text)

    def id_of(self, token: int | str) -> int:
        """The id of a token that the recipe names. Without a tokenizer, any id is taken."""
        name = self._vocabulary.name
        if isinstance(token, int):
            if self.tokenizer is not None and token >= self.size:
                raise TokenloomError(f"tokens: the ids of {name} end at {self.size - 1:,} (got {token:,}).")
            return token
        if self.tokenizer is None:
            raise TokenloomError(
                f'tokens: there is no tokenizer to look "{token}" up in. Give its id, or set tokenizer.'
            )
        if (found := self.find(token)) is None:
            raise TokenloomError(f'tokens: "{token}" is no token of {name}. Spell it as the vocabulary does, or by id.')
        return found

    @functools.cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids that stand for no text."""
        found = {self._vocabulary.bos_id, self.eos_id, self._index.files.manifest.bos_id}
        if self.tokenizer is not None:
            opening, closing = self.tokenizer.wrap
            found |= {*self.tokenizer.control_tokens.values(), *opening, *closing}
        return frozenset(token for token in found if token is not None)

    @functools.cached_property
    def stored_bos(self) -> int | None:
        """The control token with which the stored documents start, if they do."""
        return self._usual_control(self._first_documents[0])

    @functools.cached_property
    def stored_eos(self) -> int | None:
        """The control token with which the stored documents end, if they do."""
        starts, lengths = self._first_documents
        return self._usual_control(starts + lengths - 1)

    @functools.cached_property
    def _first_documents(self) -> tuple[Ints, Ints]:
        """A store does not say how its documents end, so the ends of its first few are looked at."""
        return self._index.spans(np.arange(min(_DOCUMENTS_SEEN, self._index.count)))

    def _usual_control(self, positions: Ints) -> int | None:
        """The token at most of these positions, if that is a control token and does not stand for unknown text."""
        shards, offsets, _ = self._index.place(positions)
        seen = collections.Counter(map(self._index.token_at, shards.tolist(), offsets.tolist()))
        ((token, count),) = seen.most_common(1)
        is_unknown = self.tokenizer is not None and token == self.tokenizer.unk_id
        return token if 2 * count > len(positions) and token in self.control_ids and not is_unknown else None
