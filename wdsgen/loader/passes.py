"""Passes over the data: delivering a Loader's batches from its position on, and moving that position."""

import copy
import os
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from webdataset import DataPipeline

from wdsgen.loader.counters import Counters
from wdsgen.loader.course import Course
from wdsgen.loader.cursor import Cursor
from wdsgen.loader.device import on_device
from wdsgen.loader.frameworks.lightning import LightningLink
from wdsgen.loader.frameworks.misuse import refuse_second_division, refuse_unknown_length, refuse_worker
from wdsgen.loader.planner import Planner
from wdsgen.loader.position import Position
from wdsgen.loader.prefetch.skipping import Losses
from wdsgen.loader.schedule.base import Step
from wdsgen.loader.supply import Supply
from wdsgen.loader.versions import naming_lost_versions


class Passes:
    """Runs the passes of one Loader.

    Its methods take the Loader, whose `pipeline` and `repetitions` a user may change at any time. Keeping it
    would make a reference cycle, and a dropped Loader's workers would run until the next garbage collection.

    Attributes:
        last_step: The step of the batch that was delivered last.
        is_read_ahead: Whether an ordinary dataloader of Accelerate's reads ahead of the latest pass.
    """

    def __init__(
        self, planner: Planner, position: Position, supply: Supply, losses: Losses, counters: Counters
    ) -> None:
        self.counters = counters
        self.planner, self.supply, self.losses = planner, supply, losses
        self.cursor = Cursor(planner, position)
        self.last_step: Step | None = None
        self.is_read_ahead = False
        self._lightning = LightningLink()

    def copy(self) -> "Passes":
        """For another Loader, which starts at the same position and moves by itself."""
        return Passes(
            self.planner.copy(),
            self.cursor.position,
            copy.copy(self.supply),
            copy.deepcopy(self.losses),
            self.counters.anew(),
        )

    def start(self, loader: DataPipeline) -> Generator[Any, None, None]:
        """One pass. It reads the position at its first batch, since frameworks set that after `iter()`."""
        # The search for Lightning's Trainer is slow, so it is left out where no run can be resuming.
        if loader.repetitions < 0 or self.last_step is None or self.cursor.position.restored:
            self._lightning.connect(loader)
            self._lightning.resume(loader, self.cursor)
        return self.counters.watching(self._run(loader))

    def restart(self, loader: DataPipeline, number: int) -> None:
        """Start a pass afresh for a framework. Lightning may have fetched the pass's first batch already."""
        self._lightning.connect(loader)
        # A Trainer that was asked for its estimated_stepping_batches has started the pass before it resumed.
        if (resumed := self._lightning.resume(loader, self.cursor, is_started=True)) is not None:
            number = resumed
        if self._lightning.fetches_ahead(loader):
            self.cursor.hold_last_batch()
        self.cursor.restart_pass(number, loader.repetitions)
        if loader.repetitions > 0 and self._lightning.is_connected:
            refuse_unknown_length(loader, self.planner.follows)
            self.cursor.begin_epoch()
            self._lightning.measure(loader)

    def batches(
        self,
        loader: DataPipeline,
        supply: Supply,
        course: Course,
        steps: Iterable[Step],
        following: Iterable[Step] | None = None,
    ) -> Generator[tuple[Step, Any], None, None]:
        """The finished batches of these steps. Each is counted, with the samples that it has lost."""
        prefetcher = supply.prefetcher(course)
        with naming_lost_versions(course.tables), closing(prefetcher.batches(steps, following)) as pairs:
            for step, batch in on_device(course.program.finish(pairs, loader.invoke), supply.device):
                if step.skipped:
                    self.losses.add(step, course.schedule.samples)
                self.counters.add(step)
                yield step, batch

    def _run(self, loader: DataPipeline) -> Generator[Any, None, None]:
        cursor = self.cursor
        refuse_worker()
        self.is_read_ahead = refuse_second_division(loader, self.planner.schedule().world_size)
        self._lightning.restore_wrapper(loader)
        # A wrapper that has no state leaves only Lightning's count of batches to go by.
        is_new_stream = loader.repetitions < 0 and not cursor.is_under_way
        if is_new_stream and (trained := self._lightning.batches_trained(loader)):
            cursor.seek(*divmod(trained, cursor.epoch_length))
        is_held = self._lightning.fetches_ahead(loader)
        cursor.begin_pass()
        while True:
            is_finished = yield from self._rest_of_epoch(loader, is_held)
            if is_finished:
                cursor.next_epoch()
                if loader.repetitions > 0 and cursor.position.epoch % loader.repetitions == 0:
                    return

    def _rest_of_epoch(self, loader: DataPipeline, is_held: bool) -> Generator[Any, None, bool]:
        """Returns False if it must start again from the position: after a `seek`, or in a forked child."""
        planner, cursor = self.planner, self.cursor
        planner.warn_if_ranks_may_differ()
        planner.use_stages(loader.pipeline)
        cursor.begin_epoch()
        position, course, process = cursor.position, planner.course, os.getpid()
        rest, following = planner.steps(position.epoch, position.step)
        with closing(self.batches(loader, self.supply, course, rest, following)) as pairs:
            for step, batch in pairs:
                self.last_step = step
                cursor.deliver(step, is_held)
                yield batch
                # A forked child has none of the threads that were making the next batches.
                if not cursor.is_just_after(step) or not planner.is_on(course) or os.getpid() != process:
                    return False
                is_held = is_held or cursor.position.held
        return True


class Sampler:
    """What Lightning looks for in a dataloader, to start each of its epochs."""

    def __init__(self, loader: DataPipeline, passes: Passes) -> None:
        self._loader, self._passes = loader, passes

    @property
    def batch_size(self) -> int:
        planner = self._passes.planner
        return max(bucket.batch_size for bucket in planner.schedule().summary(0).buckets)

    def set_epoch(self, epoch: int) -> None:
        """Start the epoch afresh, as a DataLoader would, unless a state has just been restored."""
        self._passes.restart(self._loader, epoch)
