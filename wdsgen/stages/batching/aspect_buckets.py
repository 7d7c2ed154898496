"""Sizes to crop images to, and which image goes to which."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from wdsgen.runtime.arguments import Size, check_choice, check_int, parse_size
from wdsgen.runtime.errors import WdsgenError, warn

_AREA = 768 * 512


class aspect_buckets(Sequence[Size]):
    """A list of (width, height) for `bucket_batch(aspect=...)`.

    An image goes to the bucket with the nearest ratio and, among buckets of one ratio, the nearest area.
    It is cropped to fit, and never stretched.

    Args:
        sizes: A list of (width, height). By default the sizes follow NovelAI's scheme: for each width, the
            tallest height within `area`; the same with the sides swapped; and `base`.
        area: The most pixels in a bucket.
        step, min_side, max_side: A side is a multiple of `step`, from `min_side` to `max_side`.
        base: One more bucket. By default, the largest square within `area`, or 512 for the default area.
        max_error: An image is an outlier if its ratio and its bucket's differ by more than this share.
        outliers: "keep" crops outliers like any image, and "drop" leaves them out. A warning counts them.
    """

    def __init__(
        self,
        sizes: Iterable[Any] | None = None,
        *,
        area: int = _AREA,
        step: int = 64,
        min_side: int = 256,
        max_side: int = 2048,
        base: int | Size | None = None,
        max_error: float = 0.5,
        outliers: str = "keep",
    ) -> None:
        self._scheme: dict[str, Any] | None = None
        if sizes is None:
            limits = {"area": area, "step": step, "min_side": min_side, "max_side": max_side}
            self._scheme = limits | {"base": base}
            sizes = _scheme(**{name: check_int(name, value) for name, value in limits.items()}, base=base)
        if isinstance(sizes, str) or not isinstance(sizes, Iterable):
            raise WdsgenError(
                f"Aspect buckets are a list of (width, height), not {sizes!r}. For an area, pass area=."
            )
        self._sizes = sorted({parse_size("A bucket", size) for size in sizes}, key=lambda s: (s[0] / s[1], s))
        if not self._sizes:
            raise WdsgenError(
                "There are no aspect buckets. List sizes, or give an area of min_side² or more."
            )
        if not isinstance(max_error, int | float) or not max_error >= 0:
            raise WdsgenError(f"max_error must be a number of 0 or more, not {max_error!r}.")
        self._max_error = max_error
        self.drops_outliers = check_choice("outliers", outliers, ("keep", "drop")) == "drop"
        self._ratios = np.log([width / height for width, height in self._sizes])
        self._areas = np.log([width * height for width, height in self._sizes])

    def __len__(self) -> int:
        return len(self._sizes)

    @overload
    def __getitem__(self, number: int) -> Size: ...
    @overload
    def __getitem__(self, number: slice) -> list[Size]: ...
    def __getitem__(self, number: int | slice) -> Size | list[Size]:
        return self._sizes[number]

    def __repr__(self) -> str:
        dropping = f", max_error={self._max_error}, outliers='drop'" if self.drops_outliers else ""
        return f"aspect_buckets({self._sizes}{dropping})"

    def as_call(self) -> str:
        """The shortest Python that makes these buckets. `repr` lists every size, as saved states have it."""
        if self._scheme is None or self.drops_outliers:
            return repr(self)
        defaults = aspect_buckets.__init__.__kwdefaults__ or {}
        given = [f"{name}={value!r}" for name, value in self._scheme.items() if value != defaults[name]]
        return f"aspect_buckets({', '.join(given)})"

    def assign(self, widths: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each image's bucket, and whether it is an outlier. Among buckets of one ratio, the area decides."""
        ratios = np.log(widths / heights)
        distinct, first, counts = np.unique(self._ratios, return_index=True, return_counts=True)
        # The 1e-12 sends an image midway between two buckets the same way with every maths library.
        nearest = np.searchsorted((distinct[1:] + distinct[:-1]) / 2 + 1e-12, ratios)
        buckets = first[nearest]
        for shared in np.flatnonzero(counts > 1):
            areas, chosen = self._areas[first[shared] :][: counts[shared]], nearest == shared
            image_areas = np.log(widths[chosen].astype(np.float64) * heights[chosen])
            buckets[chosen] += np.searchsorted((areas[1:] + areas[:-1]) / 2 + 1e-12, image_areas)
        return buckets, np.abs(ratios - distinct[nearest]) > math.log1p(self._max_error) + 1e-12

    def warn_of_outliers(self, count: int, example: str) -> None:
        fate = (
            "left out"
            if self.drops_outliers
            else 'heavily cropped. Pass outliers="drop" to leave them out, or add buckets'
        )
        warn(
            f"{count:,} samples, such as {example}, are over {self._max_error:.0%} from the ratio of every "
            f"aspect bucket, and are {fate}."
        )


def _scheme(area: int, step: int, min_side: int, max_side: int, base: Any) -> Iterator[Size]:
    for side in range(math.ceil(min_side / step) * step, max_side + 1, step):
        other = min(area // side, max_side) // step * step
        if other >= min_side:
            yield from ((side, other), (other, side))
    square = min(512 if area == _AREA else math.isqrt(area), max_side) // step * step
    if base is not None or square >= min_side:
        yield parse_size("base", square if base is None else base)
