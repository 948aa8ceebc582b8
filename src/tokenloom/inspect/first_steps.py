"""Finds the first row of a run that has any of some tokens, for many ranges of tokens at once."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import expand, groups
from tokenloom.inspect.find_rows import Tracer, Wanted
from tokenloom.order.layout import count_targets
from tokenloom.order.single import Single
from tokenloom.sources.open_run import OpenRun

ROWS_PER_TRACE = 1000
"""Tracing one range backwards costs about as much as going through so many rows of the run."""
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True, order=True)
class FirstRow:
    """A row that a loop serves, and how many of the tokens are its inputs and its targets."""

    step: int
    global_row: int
    inputs: int
    targets: int | None


def first_rows(open_run: OpenRun, wanted: list[Wanted], end: int) -> list[FirstRow | None]:
    """For each range of tokens, its first row before step `end`. Steps in `skip_steps` and crops give none."""
    run = open_run.order
    tracer = Tracer(run, 0, end, 1, open_run.kind.repeats(open_run.recipe))
    rows = sum((min(end, stretch.end) - stretch.first) * stretch.batch_size for stretch in run.stretches_of(0, end))
    found: list[FirstRow | None] = [None] * len(wanted)
    for source_id, at in groups(np.array([one.source_id for one in wanted])):
        places = np.arange(len(wanted))[at].tolist()
        layout = run.layouts[source_id]
        held = [layout.rows_holding(0, wanted[place].first_input, wanted[place].stop) for place in places]
        # A scan would look to the end of the run for tokens that the layout puts in no row.
        places = [place for place, own in zip(places, held, strict=True) if own is None or len(own)]
        own = [wanted[place] for place in places]
        is_scan_quicker = rows < ROWS_PER_TRACE * len(own) and not isinstance(layout, Single)
        if held[0] is None or is_scan_quicker:
            firsts = _scanned(open_run, own, end)
        else:
            firsts = [_traced(tracer, one) for one in own]
        for place, first in zip(places, firsts, strict=True):
            found[place] = first
    return found


def _traced(tracer: Tracer, wanted: Wanted) -> FirstRow | None:
    """Runs the order backwards. It asks for more rows only while none of them is served."""
    most = 1
    while True:
        rows, has_more = tracer.appearances(wanted, most)
        for row in rows:
            if row.fate == "served" and row.step is not None and row.global_row is not None:
                return FirstRow(row.step, row.global_row, row.inputs, None if wanted.are_drawn else row.targets)
        if not has_more:
            return None
        most *= 8


def _scanned(open_run: OpenRun, wanted: list[Wanted], end: int) -> list[FirstRow | None]:
    """Goes through the rows of the run until all are found. They are of one source."""
    run = open_run.order
    source_id = wanted[0].source_id
    layout = run.layouts[source_id]
    lows, starts, stops = np.array([(one.first_input, one.start, one.stop) for one in wanted]).T
    skipped = np.array(sorted(open_run.skipped), np.int64)
    found: list[FirstRow | None] = [None] * len(wanted)
    left = np.arange(len(wanted))
    step = 0
    while step < end and len(left):
        # 1. List the source's spans in the next steps.
        plan = run.plan(step, _ROWS_AT_ONCE)
        step = plan.end
        steps = plan.first + np.arange(len(plan.rows)) // plan.batch_size
        own = np.flatnonzero((plan.rows.source == source_id) & (steps < end) & ~np.isin(steps, skipped))
        if not len(own):
            continue
        spans = layout.spans(plan.rows.passes[own], plan.rows.row[own])
        # 2. Pair each range with the spans that overlap it.
        by_start = np.argsort(spans.start)
        first = np.searchsorted(spans.start[by_start], lows[left] - spans.count.max())
        which, nth = expand(np.searchsorted(spans.start[by_start], stops[left]) - first)
        span = by_start[first[which] + nth]
        overlaps = spans.start[span] + spans.count[span] > lows[left[which]]
        which = left[which[overlaps]]
        span = span[overlaps]
        # 3. Keep the earliest for each.
        order = np.lexsort((span, which))
        done, firsts = np.unique(which[order], return_index=True)
        span = span[order[firsts]]
        ends = spans.start[span] + spans.count[span]
        inputs = np.minimum(ends, stops[done]) - np.maximum(spans.start[span], starts[done])
        low = np.maximum(spans.start[span], lows[done])
        targets = count_targets(layout.documents, low, np.minimum(ends, stops[done] - 1) - low)
        for at, place, fed, trained in np.column_stack([done, own[spans.row[span]], inputs, targets]).tolist():
            targeted = None if wanted[at].are_drawn else trained
            found[at] = FirstRow(int(steps[place]), place % plan.batch_size, fed, targeted)
        left = np.setdiff1d(left, done)
    return found
