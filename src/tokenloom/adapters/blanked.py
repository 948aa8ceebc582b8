"""Takes blanked pairs out of a micro-batch, for trainers whose loss is a mean over pairs."""

import copy

import numpy as np

from tokenloom.batch import regroup
from tokenloom.batch.batch import Batch


def without_blanked_rows(micro: Batch) -> Batch:
    """A `padded` batch of the rows that no phase has blanked. If there are none, it has one empty row."""
    place = micro.place
    assert place is not None
    marks = place.builder.blank_marks(place.rows, micro.step, place.unpacked)
    if marks is None or not marks.is_blank.any():
        return micro
    rest = copy.copy(micro)
    values, rest.place = regroup.part_of(micro, place, np.unique(marks.table.row[~marks.is_blank]))
    rest.update(values)
    return rest
