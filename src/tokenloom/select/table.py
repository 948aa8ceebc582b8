"""The table of selections, in the order in which they run."""

from tokenloom.select.caps import MaxValidation, Sample
from tokenloom.select.conditions import Conditions
from tokenloom.select.dedupe import Dedupe
from tokenloom.select.exclude import Exclude
from tokenloom.select.held_out_copies import HeldOutCopies
from tokenloom.select.holdout import Holdout
from tokenloom.select.selection import Selection

SELECTIONS: dict[str, Selection] = {
    "holdout": Holdout(),
    "dedupe": Dedupe(),
    "sample": Sample(),
    "max_validation": MaxValidation(),
    "select": Conditions(),
    "held_out_copies": HeldOutCopies(),
    "exclude": Exclude(),  # last, so that excluding a held-out document brings no copy of it back into training
}
