"""The largest inputs that we take without being asked to."""

from dataclasses import dataclass

from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import WdsgenError

LARGEST_RECORD = 2**32 - 1
"""The index holds sizes in 32 bits."""


@dataclass(frozen=True)
class Limits:
    max_pixels: int = 178_000_000
    max_line_size: int = 64_000_000
    """In bytes, for a line of a table, a caption, or one sample's JSON."""
    max_array_size: int = 2_000_000_000
    """In bytes, for one field of one sample, of any kind."""

    def check_pixels(self, width: int, height: int, what: str = "image") -> None:
        if width * height > self.max_pixels:
            raise WdsgenError(
                f"the {what} claims {width}×{height} pixels, "
                f"over the limit of {self.max_pixels:,} (--max-pixels)"
            )

    def check_size(self, what: str, size: int) -> None:
        if size > self.max_array_size:
            raise WdsgenError(
                f"{what} claims {format_bytes(size)}, "
                f"over the limit of {format_bytes(self.max_array_size)} (--max-array-size)"
            )

    def too_long(self, what: str) -> str:
        """The cause to give for a text or JSON value of over `max_line_size` bytes."""
        return f"{what} is longer than the limit of {format_bytes(self.max_line_size)} (--max-line-size)"


ANY_STORED = Limits(1 << 40, LARGEST_RECORD, LARGEST_RECORD)
"""For reading a set, which may have been written with any limits."""
