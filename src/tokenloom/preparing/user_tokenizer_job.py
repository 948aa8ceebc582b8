"""A source of records whose tokenizer is a user's object, which may fail on any of them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from tokenloom.errors import BadFile, TokenloomError, TokenloomWarning
from tokenloom.kinds.encoder import Encoder
from tokenloom.kinds.map_advice import Advises, Reshape
from tokenloom.preparing.record_job import RecordJob
from tokenloom.store.shard import Encoded
from tokenloom.tokenizer.user.definition import UserDefinition
from tokenloom.tokenizer.user.tokenizer import BadText, BadTokenizer


class _BlamingEncoder:
    """An Encoder that finds the records on which the tokenizer fails. The one inside tokenizes many at once."""

    def __init__(self, inner: Encoder, definition: UserDefinition) -> None:
        self._inner = inner
        self._definition = definition

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self._inner, name)

    @property
    def portable(self) -> bool:
        return self._inner.portable and self._definition.portable

    def reshape(self, record: dict[str, Any]) -> Reshape | None:
        try:
            list(self._inner.encode([record]))
        except BadText:  # no map would help
            return None
        return self._inner.reshape(record) if isinstance(self._inner, Advises) else None

    def encode(self, records: list[Any]) -> Iterator[Encoded]:
        try:
            return iter(list(self._inner.encode(records)))
        except (BadText, BadTokenizer) as error:
            return self._one_by_one(records, error)

    def _one_by_one(self, records: list[Any], cause: TokenloomError) -> Iterator[Encoded]:
        problems = []
        for number, record in enumerate(records):
            try:
                parts = list(self._inner.encode([record]))
            except BadText as error:
                problems.append((number, str(error)))
            except BadTokenizer as error:
                raise BadFile(str(error), number) from None
            except BadFile as error:
                error.record = number
                raise
            else:
                yield from (part.of_records(np.array([number])) for part in parts)
        if not problems:
            raise BadFile(f"from this record on, {cause} It does not fail so on every try.")
        yield replace(next(self._inner.encode([])).without_documents(), problems=problems)


@dataclass(frozen=True, eq=False, kw_only=True)
class UserTokenizerJob(RecordJob):
    """Its errors have the file and line of the record, and it stays in this process if the tokenizer has to."""

    @property
    def _user_definition(self) -> UserDefinition:
        return cast(UserDefinition, self.definition)

    def _encoder(self, first: list[Any]) -> Encoder:
        return cast(Encoder, _BlamingEncoder(super()._encoder(first), self._user_definition))

    def for_cluster(self) -> RecordJob | None:
        if self._user_definition.portable:
            return super().for_cluster()
        why = f'Source "{self.name}" is prepared on this machine: its tokenizer cannot be sent to Ray.'
        warnings.warn(why, TokenloomWarning, stacklevel=3)
        return None
