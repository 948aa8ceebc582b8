"""A recipe as torchtitan's BaseDataLoader."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
import tyro
from torchtitan.components.dataloader import BaseDataLoader

from tokenloom.adapters.fixed_rows import FixedRows, open_loader
from tokenloom.errors import TokenloomError

TRAINER = "torchtitan"
_STATE = "tokenloom"


class TitanDataLoader(BaseDataLoader):  # type: ignore[misc]
    """Yields `({"input", "positions"}, labels)` for one data-parallel rank. Its state is the same on all ranks."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        recipe: str = ""
        """The path of a tokenloom recipe. The validator's is that of training, unless it is set."""
        split: str = "train"
        """The recipe's split to serve."""
        arguments: Annotated[dict[str, Any], tyro.conf.Suppress] = field(default_factory=dict)
        """For the Loader."""
        rows_per_pass: Annotated[int | None, tyro.conf.Suppress] = None
        """The rows of a forward pass over all its pipeline micro-batches. The trainer of `with_recipe` sets it."""
        infinite: Annotated[bool, tyro.conf.Suppress] = False
        """The validator sets it so that no rank runs out before another. Here none does, so no row is repeated."""

    def __init__(
        self, config: Config, *, dp_world_size: int, dp_rank: int, seq_len: int, local_batch_size: int, **unused: Any
    ) -> None:
        if config.rows_per_pass is None:
            raise TokenloomError(
                "torchtitan does not tell a data loader the size of a step, so its steps might not be the recipe's. "
                "Pass the trainer's config through tokenloom.adapters.with_recipe."
            )
        self.loader = open_loader(config.recipe, config.arguments, config.split, dp_rank, dp_world_size, TRAINER)
        width = 0 if self.loader.cursor.training else seq_len
        self.rows = FixedRows(self.loader, local_batch_size, config.rows_per_pass, width, TRAINER)

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        for micro in self.rows:
            yield {"input": micro.inputs, "positions": micro.positions}, micro.targets

    def state_dict(self) -> dict[str, Any]:
        # One string, because torch.distributed.checkpoint loads only the keys that a new loader's state has too.
        return {_STATE: json.dumps(self.rows.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows.load_state_dict(json.loads(state_dict[_STATE]))
