"""What an objective in the table has beyond the interface of batches: its keys, and how it is made."""

from abc import abstractmethod
from typing import Any, ClassVar

from tokenloom.batch.objective import Objective
from tokenloom.objectives.source_tokens import SourceTokens
from tokenloom.recipe.key_groups import Keys


class SourceObjective(Objective):
    """An objective that a recipe can name. The errors of its constructor get the source's name later."""

    keys: ClassVar[type[Keys]] = Keys
    """Its settings in a recipe."""
    default_layout: ClassVar[str] = "pack"

    @abstractmethod
    def __init__(self, keys: Any, tokens: SourceTokens) -> None:
        """Sets `cut` and `settings`."""
