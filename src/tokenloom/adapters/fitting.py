"""Chooses the format in which a trainer's model gets a loader's steps. The loader keeps its own format."""

import warnings
from dataclasses import replace

from tokenloom.batch.shape import Presentation
from tokenloom.errors import TokenloomWarning, printable
from tokenloom.loader import Loader
from tokenloom.models.fit import Fit, padded_for
from tokenloom.models.vocabulary import check_size


def readable(loader: Loader, fit: Fit, wanted: Presentation) -> Presentation:
    """Returns `wanted` with the model's pad id, or `padded` if the model would mix up packed documents."""
    open_run = loader.cursor.run
    check_size(fit.model, open_run.vocabulary)
    name = fit.model.name
    open_run.check_synthetic_ids(fit.model.vocab_size, name)
    message = None
    wanted = replace(wanted, bounds=wanted.bounds and fit.model.takes("cu_seq_lens_q"))
    if (reads := fit.reads(wanted)) is False:
        if loader.format != "shifted":
            message = (
                f'{name} does not read each document of format="{wanted.format}" as it would alone, so it gets the '
                'same steps in format="padded". If their padding takes too much memory, use more micro-batches.'
            )
        wanted = replace(wanted, format="padded")
    elif reads is None:
        message = (
            f"It cannot be told whether {name} keeps packed documents apart: {fit.failure}. Try it with "
            'tokenloom.adapters.check_isolation, or pass format="padded".'
        )
    if message:
        warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
    return padded_for(wanted, open_run, fit.model)
