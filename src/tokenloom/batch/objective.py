"""The interface of objectives, and the step that lets each rewrite its pieces in a filled batch."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.batch import fill
from tokenloom.compiled import inlined, kernel
from tokenloom.order.framing import FramedSpans, Framing

# The columns of a table of frames. A frame is the positions of one piece: INPUTS of them from AT on, of which the
# first COUNT hold stored tokens. In a plan AT is the frame's first row in the table of pieces, and in a batch its place
# in the flattened arrays.
AT, COUNT, INPUTS, TARGETS, SEED, IS_FIRST, IS_LAST = range(7)


class Objective(Framing):
    """What a source's rows train, where that is not simply the next token of each document."""

    default_format: ClassVar[str | None] = None
    """For a loader that is given none."""
    keeps_targets: ClassVar[bool] = False
    """Whether a piece trains just the stored tokens that it would without the objective, besides any that are added."""

    settings: dict[str, Any]
    """JSON for all that decides its rows, token ids included. Saved states hold it, so its form may never change."""
    added_ids: tuple[int, ...] = ()
    """The ids that it puts among the stored tokens."""

    @abstractmethod
    def rewrite(self, inputs: Ints, targets: Ints, frames: Ints) -> None:
        """Rewrites each frame of a batch's flattened arrays in place, leaving as many targets as `measure` has said.

        A frame comes with its stored tokens as inputs and the token after each as its target. The rest is undefined.
        """


def with_frames(
    pieces: Ints, rows: Ints, spans: dict[int, FramedSpans], sources: Ints
) -> tuple[Ints, Ints, dict[int, Ints]]:
    """Adds a blank piece after each span that takes more positions than it reads.

    `rows` has the row of each piece, and `sources` the source of each row. Returns the new pieces and their rows, and
    a table of frames for each source in `spans`.
    """
    # 1. Find each span's first and last piece. Spans are isolated, so each starts at position 0.
    firsts = np.flatnonzero(pieces[:, fill.POSITION] == 0)
    lasts = np.append(firsts[1:], len(pieces)) - 1
    owners = sources[rows[firsts]]
    own = {source_id: np.flatnonzero(owners == source_id) for source_id in spans}
    blanks = np.zeros(len(pieces), np.int64)
    for source_id, found in spans.items():
        blanks[lasts[own[source_id]]] = found.inputs - found.count
    # 2. Insert the blanks, which moves the pieces after them.
    copies = 1 + (blanks > 0)
    moved = np.cumsum(copies) - copies
    frames = {}
    for source_id, found in spans.items():
        drawn = found.pieces
        at = moved[firsts[own[source_id]]]
        columns = [at, found.count, found.inputs, found.targets, drawn.seed, drawn.is_first, drawn.is_last]
        frames[source_id] = np.column_stack(columns)
    return fill.extend(pieces, blanks, fill.BLANK), rows.repeat(copies), frames


@kernel
def place_frames(frames: Ints, pieces: Ints, edges: Ints, first: int, stop: int, rows: int, width: int) -> Ints:
    """A plan's frames that lie in rows first:stop, with their places in the arrays that `fill` writes for those."""
    low = np.searchsorted(frames[:, AT], edges[first])
    found = frames[low : np.searchsorted(frames[:, AT], edges[stop])].copy()
    frame = 0
    for row in range(rows):
        place = row * width
        for at in range(edges[first + row], edges[stop if rows == 1 else first + row + 1]):
            if frame < len(found) and frames[low + frame, AT] == at:
                found[frame, AT] = place
                frame += 1
            place += pieces[at, fill.COUNT]
    return found


@inlined
def copy_tokens(to: Ints, at: int, source: Ints, start: int, stop: int) -> int:
    """For kernels: copies source[start:stop] to another array, several times as fast as a slice. Returns its end."""
    written = to[at : at + stop - start]
    read = source[start:stop]
    for i in range(len(written)):
        written[i] = read[i]
    return at + stop - start


@kernel
def shift_labels(labels: Ints, targets: Ints, frames: Ints, width: int) -> None:
    """Makes the label after each position of the frames its target again, within each row."""
    for frame in range(len(frames)):
        at = frames[frame, AT]
        stop = at + frames[frame, INPUTS]
        copy_tokens(labels, at + 1, targets, at, stop if stop % width else stop - 1)
