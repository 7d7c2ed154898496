"""How much of a GPU's time goes to waiting for a batch, with `device=` and without.

A step is 50 ms of matrix products, and ends by waiting for the GPU, as a loop that logs its loss does. The
result is the share of the GPU's time between a step's end and the next step's start, by the GPU's clock, over
200 steps after 60 of warm-up. Without CUDA the section is skipped.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import wdsgen
from benchmarks import contenders
from benchmarks.rows import Row
from benchmarks.run import Run
from benchmarks.sets import latent_set
from benchmarks.timing import medians
from benchmarks.workloads import WORKLOADS, Workload

STEP_MILLISECONDS = 50
WAYS: dict[str, dict[str, Any]] = {
    "device=": {"device": "cuda"},
    "pin_memory, then .to()": {"pin_memory": True},
    ".to()": {},
}


def measure(run: Run) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("  skipped: it needs a CUDA device, and there is none", flush=True)
        return
    for workload in WORKLOADS.values():
        share = partial(_waiting_share, run, latent_set(run, workload), workload)
        shares = medians(
            {name: partial(share, options) for name, options in WAYS.items()}, run.long_effort.rounds
        )
        work = f"Time waiting for {workload.title}, batch {workload.batch_size}"
        yield Row(f"{work}, on {torch.cuda.get_device_name()}", shares, "%", shares["device="], "%", most=2)


def _waiting_share(run: Run, folder: Path, workload: Workload, options: dict[str, Any]) -> float:
    """In percent, by the GPU's clock: all of a run that lies between one step's end and the next's start."""
    matrix = torch.randn(4096, 4096, device="cuda")
    _step(matrix, 3)
    start, end = _step(matrix, 10)
    products = max(round(10 * STEP_MILLISECONDS / start.elapsed_time(end)), 1)
    warm_up, steps = run.size(60, 1), []
    with wdsgen.Loader(folder, *contenders.plain_stages(workload), **options) as loader:
        for batch in islice(loader.repeat(), warm_up + run.size(200, 4)):
            tensors = {name: batch[name].to("cuda", non_blocking=True) for name in workload.fields}
            steps.append(_step(matrix, products))
        workload.check({name: tensor.cpu() for name, tensor in tensors.items()})
    working = sum(start.elapsed_time(end) for start, end in steps[warm_up:])
    return 100 * (1 - working / steps[warm_up - 1][1].elapsed_time(steps[-1][1]))


def _step(matrix: torch.Tensor, products: int) -> tuple[Any, Any]:
    """It ends by waiting for the GPU, as a loop that logs its loss does."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(products):
        torch.mm(matrix, matrix)
    end.record()
    end.synchronize()
    return start, end
