"""Batches of whole prompt groups."""

from collections.abc import Iterator

from wdsgen.runtime.arguments import Size, check_int
from wdsgen.stages.batching.base import Batching, BucketKey, Sample
from wdsgen.stages.stream.groups import whole_groups


class group_by_prompt(Batching):
    """Makes batches of whole prompt groups, which `batch["group"]` tells apart.

    Args:
        prompts_per_batch: Groups for each rank. Groups may differ in size, so batches may too.
        tail: As in `bucket_batch`. A group that is repeated as padding gets a negative id of its own.
    """

    stored_name = "group_by_prompt"
    unit = "prompts"
    takes_whole_groups = True

    def __init__(self, prompts_per_batch: int, *, tail: str = "pad") -> None:
        super().__init__(tail)
        self._size = check_int("prompts_per_batch", prompts_per_batch)

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        return self._size * world_size

    def _items(self, samples: Iterator[Sample]) -> Iterator[tuple[Size | None, list[Sample]]]:
        return ((None, group) for group in whole_groups(samples))
