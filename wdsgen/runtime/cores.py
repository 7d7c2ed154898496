"""How many cores a process can count on."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from wdsgen.runtime.ranks import launched, variable

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cpu_count() -> int:
    """The cores that this process may use, within its container's quota."""
    return min(len(_affinity(0)), _quota())


def cores_of_rank() -> int:
    """This rank's share of the cores that the ranks on its machine have together."""
    # A launcher may bind each rank to a few cores. The launcher's process still has all the cores.
    together = min(len(_affinity(0) | _affinity(os.getppid())), _quota())
    together = min(together, variable("SLURM_CPUS_ON_NODE") or together)
    return max(min(cpu_count(), together // _ranks_on_this_machine()), 1)


def _ranks_on_this_machine() -> int:
    if ranks := variable("LOCAL_WORLD_SIZE") or variable("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return ranks
    # srun gives each node's count, as in "4(x2),3".
    if listed := re.findall(r"(\d+)(?:\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        return max(*map(int, listed), 1)
    # Lightning and torch's spawn set no such variable. They start a rank for each GPU.
    ranks, torch = max(launched()[1], 1), sys.modules.get("torch")
    if ranks > 1 and torch and (gpus := torch.cuda.device_count()):
        return min(ranks, gpus)
    return ranks


def _affinity(process: int) -> set[int]:
    try:
        return os.sched_getaffinity(process)
    except (AttributeError, OSError):  # macOS has no such call, and a container may hide the parent
        return set() if process else set(range(os.cpu_count() or 1))


def _quota() -> int:
    """The lowest CPU limit of this process's control group and its parents, in cores, rounded up."""
    limits = [sys.maxsize]
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            group = Path(path.lstrip("/"))
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for folder in (_CGROUPS / controllers / level for level in (group, *group.parents)):
                with suppress(OSError, ValueError):  # "max" is no limit
                    quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                    if quota > 0:
                        limits.append(math.ceil(quota / period))
    return min(limits)
