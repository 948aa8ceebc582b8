"""A DataLoader of your own, whose workers do more to each batch.

python examples/own_dataloader.py runs/dataloader
"""

import sys
from pathlib import Path
from typing import Any

from offline_recipe import recipe
from torch.utils.data import DataLoader, DistributedSampler

import tokenloom as tl
from tokenloom.adapters import BatchDataset


def add_weights(batch: tl.Batch) -> tl.Batch:
    batch["weights"] = (batch["targets"] != -100).float()
    return batch


def serve(folder: Path, steps: int = 10, workers: int = 2) -> dict[str, Any]:
    """Returns the state to put in a checkpoint."""
    loader = tl.Loader(recipe(folder, steps))
    dataset = BatchDataset(loader)  # from loader.step on, so load a state before this
    sampler = DistributedSampler(dataset, loader.world_size, loader.rank, shuffle=False)
    for batch in DataLoader(dataset, batch_size=None, sampler=sampler, num_workers=workers, collate_fn=add_weights):
        print(f"step {batch.step}: {batch['weights'].sum():.0f} targets from {', '.join(batch.sources)}")
        loader.seek(batch.step + 1)
    return loader.state_dict()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
