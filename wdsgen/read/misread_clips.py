"""The latents that wdsgen 0.2 made of clips, some of whose frames it read wrongly.

The index shows which are likely to be wrong, and those are pending. Only the files tell for sure, so the next
update looks at the file of each.
"""

import numpy as np

from wdsgen.codecs.metadata import META
from wdsgen.codecs.video.facts import clip_lengths
from wdsgen.codecs.video.misread import may_be_misread
from wdsgen.format.catalog import Catalog
from wdsgen.format.manifest import Manifest
from wdsgen.format.producers import CLIP_DURATION

_HDR_COUNT = "HDR videos, which are read without tone mapping"


def unchecked_clips(manifest: Manifest, catalog: Catalog) -> np.ndarray:
    """For each row: whether it has latents of a clip, and lacks the column that later releases write."""
    is_encoded = "frames" in manifest.models.get("vae", {}) and "latents" not in manifest.producers
    if not is_encoded or "frames" not in catalog.names:
        return np.zeros(catalog.starts[-1], bool)
    return ~np.isnan(catalog.column("frames")) & np.isnan(catalog.column(CLIP_DURATION))


def suspect_clips(manifest: Manifest, catalog: Catalog) -> np.ndarray:
    """For each row: whether its columns make it likely that its clip was read wrongly."""
    if _HDR_COUNT in manifest.provenance.get("counts", {}):  # the set does not say which videos they were
        return np.ones(catalog.starts[-1], bool)
    names = ("width", "height", "frames", "fps", "duration")
    width, height, frames, fps, duration = (np.nan_to_num(catalog.column(name), nan=1) for name in names)
    options = manifest.models["vae"]
    lengths = clip_lengths(frames, duration, options["frames"], options.get("fps"))
    is_suspect = may_be_misread(width, height, frames, fps, duration, lengths, options.get("fps"))
    for name in catalog.names:  # a table's start was kept as metadata, and the clip taken from the file's
        if name.lower().startswith(f"{META}start"):
            is_suspect |= np.nan_to_num(catalog.column(name)) > 0
    return is_suspect
