"""The long form of a source's `synthetic`."""

from tokenloom.recipe.key_groups import Keys
from tokenloom.recipe.values import Count


class SyntheticKeys(Keys):
    """Constant tokens on no disk, for timing a model."""

    tokens: Count

    @property
    def splits(self) -> dict[str, int]:
        """The tokens of each split."""
        return {"train": self.tokens}
