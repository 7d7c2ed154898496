"""Batches of whole prompt groups."""

from wdsgen.runtime.arguments import check_int
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey


class group_by_prompt(Batching):
    """Makes batches of whole prompt groups, which `batch["group"]` tells apart.

    Args:
        prompts_per_batch: Groups for each rank. Groups may differ in size, so batches may too.
        tail: As in `bucket_batch`. A group that is repeated as padding gets a new, negative id.
    """

    stored_name = "group_by_prompt"
    unit = "prompts"
    takes_whole_groups = True

    def __init__(self, prompts_per_batch: int, *, tail: str = "pad") -> None:
        super().__init__(tail)
        self._size = check_int("prompts_per_batch", prompts_per_batch)

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        return self._size * world_size
