"""Runs inside a peer's environment: writes the workload, or runs a pilot and then rounds on request."""

import gc
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Effort, Ready, reading, ready
from benchmarks.workloads import WORKLOADS


def write(module: str, workload: str, count: int, folder: Path) -> Iterator[None]:
    folder.mkdir()
    yield _peer(module).write(WORKLOADS[workload], count, folder)


def latent_rounds(module: str, effort: Effort, name: str, count: int, folder: Path) -> Iterator[Any]:
    workload = WORKLOADS[name]
    trials = _peer(module).trials(workload, folder)
    yield from _rounds(ready({one: reading(epoch, count, workload.check) for one, epoch in trials}, effort))


def image_rounds(
    module: str, effort: Effort, paths: list[str], count: int, batch_size: int, files: list[bytes]
) -> Iterator[Any]:
    from benchmarks.pictures import Crops  # it needs Pillow, which not every peer has

    crops = Crops(files)
    trials = _peer(module).trials(paths, batch_size, files, crops)
    yield from _rounds(ready({one: reading(epoch, count, crops.check) for one, epoch in trials}, effort))


def _rounds(contender: Ready) -> Iterator[Any]:
    """Its setting, and then a rate for each request."""
    gc.collect()  # which ends the workers of the settings that lost
    yield contender.setting
    while True:
        yield contender.round()


def _peer(module: str) -> Any:
    return importlib.import_module(f"benchmarks.peers.{module}")
