"""What an epoch will hold."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class BucketSummary:
    """Counts are for all ranks together, and in the summary's unit."""

    name: str
    samples: int
    batch_size: int
    """The batch size on one rank."""
    steps: int
    padded: int
    dropped: int


@dataclass(frozen=True)
class Summary:
    """An epoch's buckets and steps. It prints as a table."""

    steps: int
    """The number of steps in an epoch, on each rank."""
    world_size: int
    """The number of ranks that the epoch is planned for."""
    buckets: list[BucketSummary]
    """For each bucket: its `name`, `samples`, `batch_size`, `steps`, `padded` and `dropped`."""
    unit: str = "samples"
    """What the counts are of: "samples" or "prompts"."""
    outliers: int = 0
    """The number of images that `aspect_buckets` leaves out."""
    too_short: int = 0
    """The number of videos that are left out because they are too short for any clip."""
    videos_left_out: int = 0
    """The number of videos among pictures that are left out because `decode` was given no `frames`."""

    def __str__(self) -> str:
        samples, padded, dropped = (
            sum(getattr(bucket, name) for bucket in self.buckets) for name in ("samples", "padded", "dropped")
        )
        rows = [("bucket", self.unit, "batch", "steps", "padded", "dropped"), *map(astuple, self.buckets)]
        if len(self.buckets) > 1:
            rows.append(("total", samples, "", self.steps, padded, dropped))
        cells = [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in rows]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells]
        if self.outliers:
            lines.append(f"{self.outliers:,} samples fit no aspect bucket, and are left out.")
        if self.too_short:
            lines.append(f"{self.too_short:,} videos are too short for a clip, and are left out.")
        if self.videos_left_out:
            lines.append(f"{self.videos_left_out:,} videos are left out, since decode was given no frames.")
        return "\n".join(lines)
