"""Gives a model's generation config the stops that it is trained on."""

import warnings
from typing import Any

from tokenloom.errors import TokenloomWarning
from tokenloom.loader import Loader
from tokenloom.models.structure import transformers_models
from tokenloom.sources.trained_tokenizer import TrainedTokenizer
from tokenloom.tokenizer.transformers_format import NotWritable


def trained_tokenizer(loader: Loader) -> TrainedTokenizer | None:
    """The tokenizer for a run's checkpoints. One that cannot be written gives a warning, and training goes on."""
    run = loader.cursor.run
    if run.kind.serves_text or run.vocabulary is None or not run.vocabulary.has_tokenizer:
        return None
    try:
        return TrainedTokenizer.of(run)
    except NotWritable as error:
        warnings.warn(f"Checkpoints will lack the recipe's tokenizer. {error}", TokenloomWarning, stacklevel=2)
        return None


def set_stops(module: Any, trained: TrainedTokenizer) -> list[Any]:
    """Sets the stops of each model in `module` that generates, and returns their generation configs.

    A model keeps those of its own stops that are control tokens. Any other is a default from another vocabulary.
    """
    models = [model for model in transformers_models(module) if model.can_generate()]
    configs = [model.generation_config for model in models if getattr(model, "generation_config", None)]
    controls = set(trained.tokenizer.control_tokens.values())
    for config in configs if trained.stops else ():
        own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        stops = list(dict.fromkeys([*trained.stops, *(stop for stop in own if stop in controls)]))
        config.eos_token_id = stops if len(stops) > 1 else stops[0]
    return configs
