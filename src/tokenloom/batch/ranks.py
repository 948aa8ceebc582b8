"""Finds this process's rank and the number of ranks, and refuses to serve where rows would be doubled."""

import os
import sys
from dataclasses import dataclass

from tokenloom.errors import TokenloomError

# Each launcher's variables for the number of tasks and for this task. SLURM_NTASKS is left out: sbatch sets it also
# for a script that runs once.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


@dataclass(frozen=True)
class Ranks:
    """A loader's rank and world size, and how certain they are."""

    rank: int
    world_size: int
    given: bool
    """Whether the caller named either of them."""
    doubt: str | None
    """Why they may be wrong: the process is one of several tasks, which may share a run or each have their own."""

    @classmethod
    def find(cls, rank: int | None, world_size: int | None) -> "Ranks":
        """What is not given comes from torch.distributed, then from RANK and WORLD_SIZE, and is else 0 of 1."""
        given = rank is not None or world_size is not None
        if rank is None and world_size == 1:
            rank = 0
        if (group := _process_group()) is not None:
            rank = group[0] if rank is None else rank
            world_size = group[1] if world_size is None else world_size
        rank = _from_environment("RANK") if rank is None else rank
        world_size = _from_environment("WORLD_SIZE") if world_size is None else world_size
        doubt = _ambiguity(rank, world_size)
        rank = 0 if rank is None else rank
        world_size = 1 if world_size is None else world_size
        if not (hasattr(rank, "__index__") and hasattr(world_size, "__index__") and 0 <= rank < world_size):
            raise TokenloomError(
                f"rank should be from 0 to world_size - 1 (got rank {rank!r}, world_size {world_size!r})."
            )
        return cls(int(rank), int(world_size), given, doubt)

    def check(self) -> None:
        """Raises if the rank is ambiguous or the process group contradicts it.

        It runs before serving, since a loader that only prepares or counts may be made anywhere.

        Lightning and mp.spawn start their ranks after the script's own code has run, and set no RANK before it.
        """
        group = None if self.given else _process_group()
        if group is not None and group != (self.rank, self.world_size):
            raise TokenloomError(
                f"This loader was made as rank {self.rank} of {self.world_size}, and torch.distributed has since "
                f"made this process rank {group[0]} of {group[1]}, so rows would be doubled or lost. Make it after "
                "init_process_group, or pass rank and world_size. In Lightning, use tokenloom.adapters.DataModule."
            )
        if self.doubt is not None and group is None:
            raise TokenloomError(self.doubt)


def among_workers() -> bool:
    """Whether this process is one of several workers of a DataLoader."""
    data = sys.modules.get("torch.utils.data")
    worker = None if data is None else data.get_worker_info()
    return worker is not None and worker.num_workers > 1


def _ambiguity(rank: int | None, world_size: int | None) -> str | None:
    """The error message for a process that may be one of several ranks and cannot tell which, or None."""
    if rank is not None and world_size is not None:
        return None
    hint = "If each has a run of its own, pass world_size=1."
    for tasks, task in _LAUNCHERS.items():
        if (count := _from_environment(tasks) or 1) > 1:
            return (
                f"This process is one of {count} tasks ({tasks}), and there is no process group, so all would get the "
                f'same rows. If they share a run, pass rank=int(os.environ["{task}"]) and world_size={count}, or make '
                f"the loader after init_process_group. {hint}"
            )
    if rank is None and isinstance(world_size, int) and world_size > 1:
        return (
            f"There are {world_size} ranks, and nothing says which one this is, so all would get the same rows. Pass "
            f"rank, set RANK, or make the loader after init_process_group. {hint}"
        )
    return None


def _process_group() -> tuple[int, int] | None:
    """The rank and world size of torch.distributed, once it has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _from_environment(name: str) -> int | None:
    try:
        return int(os.environ[name]) if os.environ.get(name) else None
    except ValueError:
        raise TokenloomError(f"{name} should be a whole number (got {os.environ[name]!r}).") from None
