"""Ranking the copies of a picture or video, so that `dupes` keeps the best."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image import images
from wdsgen.codecs.video.codec import is_video_key
from wdsgen.editing.dupes import quality
from wdsgen.editing.dupes.signatures import files_of, frames_at, keys_to_read
from wdsgen.read.table import Table

_HALVING_STEP = 60
"""A JPEG with this quantisation step, which is quality 10, counts as a clean picture of half its side."""
_MOST_RIVALS = 4
_LEAST_UNCUT_SIDE = 0.7
"""An uncut copy is preferred to a crop only if its side is at least this share of the crop's."""
_LARGEST_FRAME = 4096


class Copy(NamedTuple):
    table: Table
    row: int
    uncropped_area: float
    """The picture's area before `encode` resized and cropped it, or 0 if `encode` did not."""


class Merit(NamedTuple):
    """The greater of two merits is that of the better copy."""

    clean_side: float
    """The side of a square with the original's area, reduced for the losses of compression."""
    file_size: int


class _Picture(NamedTuple):
    grey: Image.Image
    step: float
    merit: Merit


def merits_of(copies: Sequence[Copy]) -> list[Merit]:
    """The merit of each of a picture's copies. It holds at most two pictures at a time."""
    merits, sizes = [], []
    for copy in copies:
        picture = _read(copy)
        merits.append(picture.merit)
        sizes.append(picture.grey.size)

    # The rivals are the best copies of each size, and the second best of all.
    ranked = sorted(range(len(copies)), key=merits.__getitem__, reverse=True)
    best_of_size = {sizes[number]: number for number in reversed(ranked)}
    finalists = {*ranked[:2], *best_of_size.values()}
    leader, *rivals = (number for number in ranked if number in finalists)
    leading = _read(copies[leader])
    for rival in rivals[:_MOST_RIVALS]:
        picture = _read(copies[rival])
        if _is_made_from(leading, picture):
            merits[rival] = Merit(merits[leader].clean_side + 1, merits[rival].file_size)
            leader, leading = rival, picture
    return merits


def _is_made_from(copy: _Picture, source: _Picture) -> bool:
    scale = source.grey.width / copy.grey.width
    if scale <= 1 and quality.is_enlarged(copy.grey, source.grey, source.step):
        return True
    is_comparable = source.merit.clean_side >= _LEAST_UNCUT_SIDE * copy.merit.clean_side
    return is_comparable and quality.is_cut_from(copy.grey, source.grey)


def _read(copy: Copy) -> _Picture:
    """The sample's picture, or the middle frame of its video."""
    [(key, files)] = files_of(copy.table, np.array([copy.row]), keys_to_read(copy.table, "image"))
    if is_video_key(files[0].key):
        facts, [frame] = frames_at(files[0].data, [0.5], _LARGEST_FRAME)
        grey, (width, height), step = frame.convert("L"), facts.size, 0.0
    else:
        with images.reading_image(f"The picture of {key!r}"):
            image = images.open_image(files[0].data)
            width, height = images.original_size(image) or image.size
            step = quality.declared_step(image)
            grey = images.normalised(image, images.orientation(image)).convert("L")
        step = max(step, quality.measured_step(grey))
    side = (copy.uncropped_area or width * height) ** 0.5
    file_size = sum(len(file.data) for file in files)
    return _Picture(grey, step, Merit(side / (1 + step / _HALVING_STEP), file_size))
