"""The objectives that a source can name."""

from tokenloom.objectives.base import SourceObjective
from tokenloom.objectives.fim import FillInTheMiddle
from tokenloom.objectives.mlm import MaskedTokens

OBJECTIVES: dict[str, type[SourceObjective]] = {
    "fim": FillInTheMiddle,
    "mlm": MaskedTokens,
}
