"""Estimates how often a run goes through each source that has a share, without a seek to its end."""

from collections.abc import Iterator

import numpy as np

from tokenloom.batch.run_source import RunSource
from tokenloom.order.lengths import at_length
from tokenloom.order.run import FOREVER
from tokenloom.order.schedule import POOL
from tokenloom.sources.open_run import OpenRun

MANY_PASSES = 4
"""More passes than this over one source get a warning."""
_SAMPLED_ROWS = 4096


def about_repeats(open_run: OpenRun) -> Iterator[str]:
    """Yields a warning for each source with a share that the run repeats over MANY_PASSES times."""
    run = open_run.order
    shared = [
        (stream_id, open_run.sources[stream.sources[0]])
        for stream_id, stream in enumerate(run.streams)
        if stream.name != POOL
    ]
    shared = [(stream_id, source) for stream_id, source in shared if source.files is not None]
    if not shared or (run.steps == FOREVER and POOL not in run.stages[-1].shares):
        return
    passes = _passes(open_run)
    for stream_id, source in shared:
        if passes[stream_id] > MANY_PASSES:
            period = "for each pass over the sources without a share" if run.steps == FOREVER else "in this run"
            yield (
                f'Source "{source.name}" is repeated about {passes[stream_id]:,.0f} times {period}. Lower its share, '
                "or add data."
            )


def _passes(open_run: OpenRun) -> list[float]:
    """Estimates the passes over each stream. For an endless run: per pass over the pool, in its last phase."""
    run = open_run.order
    if run.by_epochs and len(run.stages) == 1:  # finding the end of each epoch has summed these already
        places = run.stretches[-1].mix.places(run.stretches[-1].stop)
        return [place / stream.size for place, stream in zip(places, run.streams, strict=True)]
    by_rows = run.recipe.share_of == "rows"
    sizes = np.array([stream.size for stream in run.streams], float)
    costs = sizes if by_rows else np.array([sum(_targets(open_run.sources[n]) for n in s.sources) for s in run.streams])
    # A stream's passes grow as its share over the cost of one pass. Scale that to each phase's rows.
    passes = np.zeros(len(sizes))
    for stretch in run.stretches[run.stretch_number(run.first) :]:
        speeds = np.array([stretch.shares.get(stream.name, 0) for stream in run.streams]) / costs
        steps = max(0, min(stretch.end, run.steps) - stretch.first)
        rows = steps * stretch.batch_size * stretch.seq_len / run.streams[0].seq_len
        passes += speeds * rows / (speeds @ sizes)
    return (speeds / speeds[0] if run.steps == FOREVER else passes).tolist()


def _targets(source: RunSource) -> float:
    """Estimates the targets in one pass over a source, from evenly spaced rows."""
    layout = at_length(source.layout, 0)
    if layout.even:
        return layout.even[0] * (layout.rows - 1) + layout.even[1]
    rows = np.arange(0, layout.rows, -(-layout.rows // _SAMPLED_ROWS))
    return float(layout.measure(np.zeros_like(rows), rows)[1].mean()) * layout.rows
