"""Runs a VAE in overlapping tiles, on the pictures and clips that do not fit the GPU whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from wdsgen.encoding.models.devices import is_out_of_memory
from wdsgen.encoding.models.vae.strides import vae_factor
from wdsgen.runtime.errors import warn

_SIDES = (1024, 512, 256, 128)
"""The sides of tiles in pixels. The largest that fits has the fewest seams."""

Shape = tuple[int, ...]


class Tiles:
    """Remembers for each shape of sample which tiles it needs, so that smaller samples stay whole.

    Attributes:
        were_used: Is set whenever the VAE works in tiles, also if it came set to do so.
    """

    def __init__(self) -> None:
        self.were_used = False
        self._sides: dict[Shape, int] = {}
        self._failed: tuple[Shape, int] | None = None
        """The shape that last ran out of memory, and the longest side that the VAE saw of it."""

    @contextmanager
    def applied(self, vae: Any, shape: Shape) -> Iterator[Any]:
        """The VAE to call for a sample whose pixels have this shape. The given VAE is never changed."""
        if side := self._sides.get(shape):
            vae = _tiled(vae, side)
        longest, self._failed = max(shape[-2:]), None
        seen = min(_tile_side(vae) or longest, longest)
        try:
            yield vae
        except RuntimeError as error:
            if is_out_of_memory(error) and hasattr(vae, "use_tiling"):
                self._failed = shape, seen
            if hasattr(vae, "clear_cache"):  # Wan's VAE would hold on to the failed clip's features
                vae.clear_cache()
            raise
        self.were_used |= seen < longest

    def shrink(self) -> bool:
        """Give the sample that has just failed tiles, or smaller tiles. Returns whether that is possible."""
        if not self._failed or self._failed[1] <= _SIDES[-1]:
            return False
        (shape, seen), self._failed = self._failed, None
        if not self._sides:
            warn(
                f"A sample of {shape[-1]}×{shape[-2]} does not fit the GPU, so the VAE works on such samples "
                "in tiles. That changes their values a little."
            )
        self._sides[shape] = next(side for side in _SIDES if side < seen)
        return True


def _tile_side(vae: Any) -> int | None:
    if not getattr(vae, "use_tiling", False):
        return None
    names = ("tile_sample_min_size", "tile_sample_min_height", "tile_sample_min_width")
    sides = [vars(vae)[name] for name in names if isinstance(vars(vae).get(name), int)]
    return min(sides, default=0) * _folding(vae)


def _folding(vae: Any) -> int:
    """Wan's kind of VAE folds patches of pixels into channels first, and measures its tiles in those."""
    return (vae.config.get("patch_size") or 1) if hasattr(vae, "clear_cache") else 1


def _tiled(vae: Any, side: int) -> Any:
    """A VAE with the same weights, whose tiles overlap by a quarter. Each class names the sizes otherwise."""
    cells, side = side // (vae_factor(vae.config) or 8), side // _folding(vae)
    sizes = {"sample_min": side, "sample_stride": side * 3 // 4, "sample_min_overlap": side // 4}
    tiled = copy(vae)
    tiled.use_tiling = True
    for kind, size in (sizes | {"latent_min": cells}).items():
        for name in (f"tile_{kind}_size", f"tile_{kind}_height", f"tile_{kind}_width"):
            if name in vars(vae):
                setattr(tiled, name, size)
    return tiled
