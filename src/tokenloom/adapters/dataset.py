"""A run as a map-style dataset, for a DataLoader of the user's own."""

import copy
import operator
import warnings

from tokenloom.adapters.served import Served
from tokenloom.batch.batch import Batch
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.loader import Loader


class BatchDataset:
    """The batches that a loader has yet to serve, on all ranks: item k * world_size + r is rank r's k-th.

    Like any dataset it is divided by a sampler, and DistributedSampler(shuffle=False) gives each rank its own. An
    item of another rank is refused, since rows would be doubled. It does not move the loader, and pickles small.
    """

    def __init__(self, loader: Loader) -> None:
        if loader.cursor.builder.tensors.device is not None:
            raise TokenloomError("Workers make batches on the CPU. Remove the loader's device, and move them yourself.")
        self._remaining = Served.of(loader)
        if self._remaining.count is None:
            raise TokenloomError("A dataset needs a length, and the recipe has steps: forever. Set steps to a number.")
        self._length = self._remaining.count * loader.world_size
        # A loader of its own never prefetches, so no thread holds its lock when a worker is forked.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TokenloomWarning)
            self._loader = copy.copy(loader)
        loader.cursor.is_copied = True

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Batch:
        loader = self._loader
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"item {index} is not among the {self._length:,} of this dataset")
        number, rank = divmod(index % self._length, loader.world_size)
        if rank != loader.rank:
            raise TokenloomError(
                f"Item {index:,} is a batch of rank {rank}, and this is rank {loader.rank} of {loader.world_size}. "
                "Give the DataLoader sampler=DistributedSampler(dataset, shuffle=False)."
            )
        return loader[self._remaining.step(number)]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        """A DataLoader calls this when it has a batch_size."""
        if len(indices) > 1:
            raise TokenloomError("Each item is a whole batch already. Give the DataLoader batch_size=None.")
        return [self[index] for index in indices]
