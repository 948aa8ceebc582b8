"""The table of selections, in the order in which they run."""

from tokenloom.select.caps import MaxValidation, Sample
from tokenloom.select.conditions import Conditions
from tokenloom.select.decontaminate import Decontaminate
from tokenloom.select.dedupe import Dedupe
from tokenloom.select.dedupe_against import CopiesInOthers, NearCopiesInOthers
from tokenloom.select.exclude import Exclude
from tokenloom.select.held_out_copies import HeldOutCopies
from tokenloom.select.holdout import Holdout
from tokenloom.select.near_copies import NearCopies, NearCopiesInHeldOut, NearCopiesOfHeldOut
from tokenloom.select.selection import Selection

SELECTIONS: dict[str, Selection] = {
    "holdout": Holdout(),
    "dedupe": Dedupe(),
    "sample": Sample(),
    "max_validation": MaxValidation(),
    "select": Conditions(),
    "held_out_copies": HeldOutCopies(),
    "decontaminate": Decontaminate(),
    # Whatever judges a document by itself comes before these, so that the copy which they keep does stay.
    "near_copies_in_held_out": NearCopiesInHeldOut(),
    "copies_in_others": CopiesInOthers(),
    "near_copies_in_others": NearCopiesInOthers(),
    "near_copies_of_held_out": NearCopiesOfHeldOut(),
    "near_copies": NearCopies(),
    "exclude": Exclude(),  # last, so that excluding a held-out document brings no copy of it back into training
}
