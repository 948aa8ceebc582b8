"""Finds this process's rank and the number of ranks."""

import os
import sys

from tokenloom.errors import TokenloomError


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given comes from torch.distributed, then from RANK and WORLD_SIZE, and is else 0 of 1."""
    if rank is None and world_size == 1:
        rank = 0
    if (group := process_group()) is not None:
        rank = group[0] if rank is None else rank
        world_size = group[1] if world_size is None else world_size
    rank = _from_environment("RANK", 0) if rank is None else rank
    world_size = _from_environment("WORLD_SIZE", 1) if world_size is None else world_size
    if not (hasattr(rank, "__index__") and hasattr(world_size, "__index__") and 0 <= rank < world_size):
        raise TokenloomError(f"rank should be from 0 to world_size - 1 (got rank {rank!r}, world_size {world_size!r}).")
    return int(rank), int(world_size)


def process_group() -> tuple[int, int] | None:
    """The rank and world size of torch.distributed, once it has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _from_environment(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise TokenloomError(f"{name} should be a whole number (got {os.environ[name]!r}).") from None
