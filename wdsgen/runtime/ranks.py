"""Which process of a distributed job this is."""

import os
import sys
from typing import Any

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError

# Slurm sets SLURM_NTASKS for a batch script too, which is one process. Only srun sets the step's count.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launched() -> tuple[int | None, int]:
    """The rank and world size from `torch.distributed`, or else from the launcher. The rank may be None."""
    if distributed := _distributed():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in _LAUNCHERS:
        if (world_size := variable(size)) is not None:
            return variable(rank), world_size
    return 0, 1


def find_rank(rank: int | None, world_size: int | None, *, guess: bool = False) -> tuple[int, int]:
    """The rank and world size, looked up where the user gave None. With `guess`, an unknown rank is 0."""
    if rank is None or world_size is None:
        found_rank, found_size = launched()
        world_size = found_size if world_size is None else world_size
        if rank is None and world_size == 1:
            rank = 0
        elif rank is None and world_size == found_size:
            rank = found_rank
    if rank is None and not guess:
        raise WdsgenError(
            f"The world size is {world_size}, and the rank is unknown. "
            "Pass rank, set RANK, or initialise torch.distributed first."
        )
    rank, world_size = check_int("rank", rank or 0, 0), check_int("world_size", world_size)
    if rank >= world_size:
        raise WdsgenError(
            f"Rank {rank} does not exist in a world of {world_size}. Check rank and world_size."
        )
    return rank, world_size


def rank_in(group: Any) -> tuple[int, int]:
    """This process's rank in a process group or a one-dimensional `DeviceMesh`, and the group's size."""
    distributed = _distributed()
    if hasattr(group, "mesh_dim_names"):
        if group.ndim != 1:
            raise WdsgenError(
                f"group is a mesh of {group.ndim} dimensions, {group.mesh_dim_names or 'without names'}. "
                'Pass only the data-parallel dimension, such as mesh["dp"].'
            )
        if (coordinate := group.get_coordinate()) is not None:
            return coordinate[0], group.size()
    elif distributed and isinstance(group, distributed.ProcessGroup):
        return group.rank(), group.size()
    elif not distributed or group != distributed.GroupMember.NON_GROUP_MEMBER:
        raise WdsgenError(
            f"group must be a process group of torch.distributed or a DeviceMesh, not {group!r:.80}."
        )
    raise WdsgenError("This process is not a member of group. Pass the data-parallel group that it is in.")


def variable(name: str) -> int | None:
    """The number in an environment variable, or None if it is unset or negative."""
    value = os.environ.get(name, "").strip()
    if value and not value.removeprefix("-").isdecimal():
        raise WdsgenError(f"The environment variable {name} must be a whole number, not {value!r}.")
    return int(value) if value and int(value) >= 0 else None


def shared_store() -> Any:
    """The key-value store that the ranks of `torch.distributed` share, once that is initialised.

    Unlike a collective, it does not hang if only some of the ranks use it.
    """
    distributed = _distributed()
    return distributed.distributed_c10d._get_default_store() if distributed else None


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
