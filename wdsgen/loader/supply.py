"""Starting, replacing and stopping a Loader's prefetcher."""

from dataclasses import replace
from typing import Any

import torch

from wdsgen.loader.course import Course
from wdsgen.loader.prefetch.prefetcher import Prefetcher, Resources
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Schedule


class Supply:
    """Keeps one prefetcher from epoch to epoch, for as long as the stages and the schedule stay the same.

    A copy or a pickle of it has no prefetcher, and starts a new one.

    Attributes:
        device: Where batches are delivered, or None to leave them where they are made.
    """

    def __init__(self, resources: Resources, device: torch.device | None) -> None:
        self._resources = resources
        self._prefetcher: Prefetcher | None = None
        self._made_for: tuple[Program, Schedule] | None = None
        self.use_device(device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetcher": None, "_made_for": None}

    def use_device(self, device: torch.device | None) -> None:
        self.device = device
        if device and device.type == "cuda":
            self._resources = replace(self._resources, pin_memory=True)
            self._prefetcher = None

    def without_prefetching(self, is_in_worker: bool) -> "Supply":
        """One that makes each batch when it is asked for. A DataLoader's worker must not touch a GPU."""
        resources = replace(self._resources, threads=0, processes=False)
        return (
            Supply(replace(resources, pin_memory=False), None)
            if is_in_worker
            else Supply(resources, self.device)
        )

    def prefetcher(self, course: Course) -> Prefetcher:
        if self._prefetcher is None or self._made_for != (course.program, course.schedule):
            self.stop()
            self._prefetcher = Prefetcher(course.sets, course.program, course.schedule, self._resources)
            self._made_for = course.program, course.schedule
        return self._prefetcher

    def stop(self) -> None:
        """End the worker processes. The next pass starts new workers."""
        if self._prefetcher:
            self._prefetcher.close()
