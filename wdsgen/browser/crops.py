"""Which bucket each sample is in, and the crop that this makes."""

from typing import Any, NamedTuple

import numpy as np

from wdsgen.browser.samples import Samples
from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.encoding.models.families.registry import family_named
from wdsgen.encoding.options import parse_buckets
from wdsgen.runtime.arguments import Size

USUAL_BUCKETS = "1024"


class Buckets(NamedTuple):
    sizes: np.ndarray
    """int32 [samples, 2]: each bucket's width and height, or zeros for a sample that has none."""
    is_grid: bool
    """Whether those count latent cells, because the set does not say how many pixels a cell has."""

    def size_of(self, number: int) -> Size | None:
        width, height = self.sizes[number].tolist()
        return (width, height) if width and height else None


def is_encoded(samples: Samples) -> bool:
    """Whether `encode` has chosen the buckets, so that the trainer cannot."""
    return "latents" in samples.table.schema.fields or "image_width" in samples.table.catalog.names


def buckets_of(samples: Samples, chosen: str) -> Buckets | None:
    """None for samples without a size. `chosen` is as for `--aspect-buckets`, unless the set is encoded."""
    index = samples.table.index
    if "latents" in samples.table.schema.fields:
        cell = samples.keep("cell", lambda: _pixels_of_a_cell(samples))

        def of_grids() -> np.ndarray:
            return np.stack([index.dimension("latents", axis) * (cell or 1) for axis in (-1, -2)], 1)

        return Buckets(samples.keep("buckets", of_grids), not cell)
    if not samples.picture_keys or "width" not in samples.table.catalog.names:
        return None

    def of_pictures() -> np.ndarray:
        sizes = np.nan_to_num(np.stack(index.image_sizes() or (), 1)).astype(np.int32)
        if not is_encoded(samples) and (buckets := parse_buckets(chosen or USUAL_BUCKETS)):
            has_size = sizes.all(axis=1)
            sizes[has_size] = np.array(buckets)[buckets.assign(*sizes[has_size].T)[0]]
        return sizes

    return Buckets(samples.keep(("buckets", chosen), of_pictures), False)


def _pixels_of_a_cell(samples: Samples) -> int | None:
    vae = samples.table.manifest.models.get("vae", {})
    family = family_named(vae.get("family"))
    if stride := vae.get("stride"):
        return stride * (family.patch if family and family.folds_patches else 1)
    # A function has no config, but each grid must be one of the sizes that it was given, shrunk.
    grids = np.stack([samples.table.index.dimension("latents", axis) for axis in (-1, -2)], 1)
    width, height = grids[grids.all(axis=1).argmax()].tolist()
    cells = [
        size[0] // width
        for size in vae.get("sizes", ())
        if width and size == [size[0] // width * side for side in (width, height)]
    ]
    return cells[0] if len(cells) == 1 else None


def crop_of(samples: Samples, number: int, chosen: str) -> dict[str, Any] | None:
    """The centre crop that a sample's bucket makes of its picture, if the set knows the picture's size."""
    buckets = buckets_of(samples, chosen)
    width, height = samples.value("width", number), samples.value("height", number)
    if not (buckets and width and height and (target := buckets.size_of(number))):
        return None
    size = int(width), int(height)
    return {
        "of": size,
        "box": crop_box(size, target, View()),
        "to": None if buckets.is_grid else target,
        "is_stored": samples.value("image_width", number) is not None,
    }
