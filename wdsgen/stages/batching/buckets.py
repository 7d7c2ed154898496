"""What makes a bucket. A Loader reads these facts from the index, and a plain pipeline from each sample."""

from collections.abc import Collection
from typing import Any, NamedTuple

from wdsgen.codecs.tensor.codec import PADDED
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.sound import AUDIO_LATENTS
from wdsgen.runtime.arguments import Size, counted
from wdsgen.runtime.errors import warn


class BucketKey(NamedTuple):
    """What the samples of a bucket have in common."""

    crop: Size | None = None
    """The size of the aspect bucket, which images are cropped to."""
    grid: Size | None = None
    """The width and height of the latents."""
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    """By batch key, the shapes of the decoded tensors that cannot be padded, and of reference images."""
    clip: int | None = None
    """The number of frames in a decoded clip."""

    @property
    def frames(self) -> int | None:
        """The number of frames in the bucket's clips, or else in its latents if `shapes` has them."""
        latents = dict(self.shapes).get("latents", ())
        return self.clip or (latents[1] if len(latents) == 4 else None)

    @property
    def size(self) -> Size | None:
        return self.crop or self.grid

    def __str__(self) -> str:
        parts = []
        if self.crop:
            parts.append(f"{self.crop[0]}×{self.crop[1]}")
        if self.grid:
            parts.append(f"{self.grid[0]}×{self.grid[1]} latents")
        if self.clip:
            parts.append(counted(self.clip, "frame"))
        for key, shape in self.shapes:
            parts.append(f"{key} {'×'.join(str(size or '*') for size in shape)}")
        return ", ".join(parts) or "all"


def is_latents(key: str) -> bool:
    """Whether a batch key is `latents`, or the `NAME_latents` of a further image."""
    return key.rpartition("_")[2] == "latents" and key != AUDIO_LATENTS


def shaping_keys(tensors: Collection[str]) -> list[str]:
    """Among the batch keys of a set's tensors, the keys whose shapes make buckets."""
    ignored: set[str] = set()
    if "text" in tensors:
        ignored.update(PADDED)
    if "latents" in tensors:
        ignored.add("latents_std")  # it has the shape of the latents
    return sorted(key for key in tensors if key not in ignored and not is_variant(key))


def warn_of_short_videos(count: int, example: str) -> None:
    warn(
        f"Too short for a clip, and left out: {counted(count, 'video')}, such as {example}. "
        "Add a shorter length to frames."
    )


def bucket_order(key: BucketKey) -> tuple[Any, ...]:
    """Sorts the buckets of a plan. Saved states depend on it."""
    return key.crop or (0, 0), key.grid or (0, 0), key.shapes, key.clip or 0
