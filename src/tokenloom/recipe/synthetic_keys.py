"""The long form of a source's `synthetic`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from tokenloom.recipe.key_groups import Keys
from tokenloom.recipe.values import Count, no_flag

DEFAULT_ID = 1


class SyntheticKeys(Keys):
    """Constant tokens on no disk, for timing a model."""

    tokens: Count
    id: Annotated[int, BeforeValidator(no_flag), Field(ge=0, lt=1 << 32)] = DEFAULT_ID
    validation: Count | None = None
    """The tokens of a validation split, which come on top of `tokens`."""

    @property
    def splits(self) -> dict[str, int]:
        """The tokens of each split."""
        if self.validation is None:
            return {"train": self.tokens}
        return {"train": self.tokens, "validation": self.validation}
