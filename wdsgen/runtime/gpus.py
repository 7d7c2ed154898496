"""The environment variables that show a process one GPU, or none."""

import os

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"

NO_GPU = {_CUDA: "", _HIP: ""}


def one_gpu_each() -> list[dict[str, str]]:
    """For each of this process's NVIDIA or AMD GPUs, the variables that show a child only that GPU."""
    import torch

    count = torch.cuda.device_count()
    # On ROCm the first wins, and both choose among the GPUs that ROCR_VISIBLE_DEVICES has left.
    variables = [_HIP, _CUDA] if torch.version.hip else [_CUDA]
    # torch numbers the visible ones from 0, and a child's list takes the place of ours.
    visible = next(filter(None, map(os.environ.get, variables)), None)
    names = visible.split(",")[:count] if visible else map(str, range(count))
    return [dict.fromkeys(variables, name.strip()) for name in names]
