"""What one Loader has delivered, read and been waited for, as numbers for a logger."""

import re
from collections.abc import Generator, Iterable
from contextlib import closing
from time import perf_counter
from typing import Any

import numpy as np

from wdsgen.loader.course import Course
from wdsgen.loader.schedule.base import Step
from wdsgen.stages.batching.buckets import BucketKey
from wdsgen.storage.traffic import Traffic, current

_LONGEST_NAME = 200
"""MLflow takes keys of up to 250 characters."""
_END: Any = object()


class Counters:
    """Only the thread that takes the batches changes it, apart from `traffic`."""

    def __init__(self, sets: int) -> None:
        self.traffic = Traffic()
        self._steps = self._samples = self._padding = self._skipped = 0
        self._waited = 0.0
        self._by_set = np.zeros(sets, np.int64)
        self._set_names = [f"samples_by_set/{number}" for number in range(sets)]
        self._by_bucket: dict[str, int] = {}
        self._bucket_names: dict[BucketKey, str] = {}
        self._listed: object = None
        """The terms of the schedule whose buckets were listed last."""

    def anew(self) -> "Counters":
        return Counters(len(self._by_set))

    def watching(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """The same batches. The time and the reads that it takes to get each are counted."""
        with closing(batches):
            while True:
                start, previous = perf_counter(), current.set(self.traffic)
                try:
                    batch = next(batches, _END)
                finally:
                    current.reset(previous)
                    self._waited += perf_counter() - start
                if batch is _END:
                    return
                yield batch

    def add(self, step: Step) -> None:
        """Count a batch that is delivered."""
        is_valid = step.repeats < 0
        samples = int(np.count_nonzero(is_valid))
        self._steps += 1
        self._samples += samples
        self._padding += len(is_valid) - samples
        self._skipped += len(step.skipped)
        if step.bucket_key not in self._bucket_names:
            self._list([step.bucket_key])
        self._by_bucket[self._bucket_names[step.bucket_key]] += samples
        if step.sets is not None:
            self._by_set += np.bincount(step.sets[is_valid], minlength=len(self._by_set))

    def values(self, course: Course) -> dict[str, int | float]:
        # Buckets are listed before their first batch, since some loggers fix their columns at the first call.
        if self._listed is not course.schedule.terms:
            self._listed = course.schedule.terms
            self._list(course.schedule.batch_sizes())
        by_set = self._by_set.tolist() if course.order.mixture else [self._samples]
        return {
            "steps": self._steps,
            "samples": self._samples,
            "padding": self._padding,
            "skipped": self._skipped,
            "bytes": self.traffic.bytes,
            "requests": self.traffic.requests,
            "seconds_waited": self._waited,
            **dict(zip(self._set_names, by_set, strict=True)),
            **self._by_bucket,
        }

    def _list(self, keys: Iterable[BucketKey]) -> None:
        for key in keys:
            name = re.sub(r"[^A-Za-z0-9]+", "_", str(key).replace("×", "x").replace("*", "N"))
            self._bucket_names[key] = f"samples_by_bucket/{name[:_LONGEST_NAME]}"
            self._by_bucket.setdefault(self._bucket_names[key], 0)
