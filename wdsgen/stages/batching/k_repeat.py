"""Each drawn prompt k times, for group-relative reinforcement learning."""

from collections.abc import Iterable, Iterator

from wdsgen.runtime.arguments import check_choice, check_int
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey
from wdsgen.stages.samples import RawSample
from wdsgen.stages.stream.batches import Item


class k_repeat(Batching):
    """Makes batches with `k` copies of each prompt, for group-relative reinforcement learning.

    Each step draws world size × `batch_size` / `k` distinct prompts. Copies share their `group` and `meta`.

    Args:
        batch_size: Samples for each rank.
        k: Copies of each prompt. It must divide world size × `batch_size`.
        placement: "scatter" shuffles the copies over the ranks, and is a Loader's default. "together" keeps
            them on one rank, so `k` must divide `batch_size`. It is the only choice in a plain pipeline.
        tail: As in `bucket_batch`.
    """

    stored_name = "k_repeat"
    unit = "prompts"

    def __init__(self, batch_size: int, k: int, *, placement: str | None = None, tail: str = "drop") -> None:
        super().__init__(tail)
        self._size, self.copies = check_int("batch_size", batch_size), check_int("k", k)
        self._placement = placement and check_choice("placement", placement, ("scatter", "together"))
        self.scatters = placement != "together"
        if not self.scatters:
            self._check_divides(1)

    def __call__(self, samples: Iterable[RawSample]) -> Iterator[list[RawSample]]:
        if self._placement == "scatter":
            raise WdsgenError(
                'Only a Loader can scatter copies over the ranks. Use a Loader, or placement="together".'
            )
        self._check_divides(1)
        return super().__call__(samples)

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        self._check_divides(world_size)
        return self._size * world_size // self.copies

    def identity(self) -> str:
        return f"{super().identity()} k={self.copies} {'scatter' if self.scatters else 'together'}"

    def _items(self, samples: Iterator[RawSample]) -> Iterator[Item]:
        prompts = 0
        for item in super()._items(samples):
            prompts += 1
            yield item
        if self.tail == "drop" and 0 < prompts < self._size // self.copies:
            raise WdsgenError(
                f"A batch takes {self._size // self.copies} distinct prompts, and there are {prompts}. "
                "Lower batch_size, or raise k."
            )

    def _check_divides(self, world_size: int) -> None:
        total = self._size * world_size
        if total % self.copies:
            batch = f"{total} samples"
            if world_size > 1:
                batch += f" ({world_size} ranks × {self._size})"
            divisors = ", ".join(str(k) for k in range(1, total + 1) if total % k == 0)
            raise WdsgenError(f"k={self.copies} does not divide the batch of {batch}. These do: {divisors}.")
