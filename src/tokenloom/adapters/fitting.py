"""Serves a loader's steps in a form that a trainer's model reads rightly. The loader keeps its own format."""

import warnings
from dataclasses import replace

from tokenloom.batch.shape import Presentation
from tokenloom.errors import TokenloomWarning, printable
from tokenloom.loader import Loader
from tokenloom.models.fit import Fit, padded_for
from tokenloom.models.vocabulary import check_size


def readable(loader: Loader, fit: Fit, wanted: Presentation) -> Presentation:
    """The presentation that is wanted, or `padded` if the model is found to mix up its documents."""
    open_run = loader.cursor.run
    check_size(fit.model, open_run.vocabulary)
    name, message = fit.model.name, None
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
