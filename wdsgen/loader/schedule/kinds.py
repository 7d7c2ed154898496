"""The kind of schedule that a batching stage needs."""

from collections.abc import Sequence
from typing import Any

from wdsgen.loader.schedule.base import Schedule, Terms
from wdsgen.loader.schedule.buckets import BucketSchedule
from wdsgen.loader.schedule.packs import PackSchedule
from wdsgen.loader.schedule.progress import ByBucket
from wdsgen.stages.batching.base import Batching


def schedule_for(
    sets: Sequence[Any],
    batching: Batching,
    terms: Terms,
    owed: Sequence[ByBucket] | None = None,
    number: int = 0,
) -> Schedule:
    return (PackSchedule if batching.patch else BucketSchedule)(sets, batching, terms, owed, number)
