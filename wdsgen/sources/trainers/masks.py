"""Reading masks as trainers do, and telling masks from pictures so that none is trained on."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.images import measure_image, open_image, reading_image, same_proportions
from wdsgen.codecs.limits import Limits
from wdsgen.inputs.paths import plain_path
from wdsgen.inputs.splits import words_of
from wdsgen.inputs.vocabulary import MASK_WORDS
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.pictures.base import Picture, Pictures
from wdsgen.sources.trainers.subset import Subset
from wdsgen.storage.location import Entry

_MASK_ENDING = re.compile(rf"[._ -]({'|'.join(sorted(MASK_WORDS))})$")
_FILES_LOOKED_AT = 3


def red_channel(data: bytes, limits: Limits) -> Image.Image:
    with reading_image("the loss mask"):
        mask = open_image(data, limits)
        mask.load()
        if mask.mode.startswith(("I", "F")):  # grey with more than 8 bits, which convert() would clip
            return mask
        mask.info.pop("transparency", None)
        return mask.convert("RGB").getchannel("R")


def stretched_to(mask: Image.Image, image: bytes, limits: Limits) -> Image.Image:
    """The mask with its image's proportions, whether that image is taken upright or as its file has it."""
    with reading_image("the image"):
        size = open_image(image, limits).size
    if same_proportions(mask.size, size) or same_proportions(mask.size, measure_image(image, limits)):
        return mask
    with reading_image("the loss mask"):
        return mask.resize(size, Image.Resampling.BILINEAR)


def is_named_for_masks(folder: str) -> bool:
    return not MASK_WORDS.isdisjoint(words_of(folder))


def pairing_name(file: Entry) -> str:
    """What an image and its mask have in common: "a" for img/A.jpg, masks/a.png and masks/a_mask.png."""
    stem = posixpath.splitext(posixpath.basename(plain_path(file.name)))[0]
    return _MASK_ENDING.sub("", stem.casefold())


def looks_like_mask(source: Pictures, file: Entry) -> bool:
    """Whether nearly all of the picture is black, white or a pure colour, or most of it is a few greys."""
    try:
        with reading_image("the image"):
            image = open_image(source.file_bytes(file), source.reading.limits)
            image.draft("RGB", (256, 256))
            pixels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB"))
    except WdsgenError:  # the conversion names a damaged file
        return False
    is_pure = ((pixels < 16) | (pixels >= 240)).all(axis=2)
    is_grey = np.ptp(pixels, axis=2).max() < 8
    commonest_greys = np.sort(np.bincount(pixels[..., 0].ravel() // 4))[-3:]
    return bool(is_pure.mean() > 0.9 or (is_grey and commonest_greys.sum() > 0.7 * is_pure.size))


def find_mask_subsets(
    source: Pictures, subsets: Sequence[Subset], pictures: Sequence[Sequence[Picture]]
) -> dict[int, list[int]]:
    """By number, the subsets that hold masks, each with the subsets that those masks belong to.

    Most of their files must be named after another subset's images. Two of three signs must also hold:
    the folder above is named for masks, no file has a caption, and the files look like masks.
    """
    if len(subsets) < 2:
        return {}
    bases = [posixpath.basename(subset.folder) for subset in subsets]
    signs = [_mask_signs(source, subset, found) for subset, found in zip(subsets, pictures, strict=True)]
    suspects = [number for number, found in enumerate(signs) if sum(found) >= 2]
    if not suspects:
        return {}
    names = [{pairing_name(picture.image) for picture in found} for found in pictures]
    masks = {}
    for number in suspects:
        # Line art looks like masks too, so the owner must show fewer signs than its masks.
        owners = [
            other
            for other in range(len(subsets))
            if sum(signs[other]) < sum(signs[number])
            and subsets[other].folder != subsets[number].folder
            and not names[number].isdisjoint(names[other])
        ]
        namesakes = [other for other in owners if bases[other] == bases[number]]
        if namesakes or not signs[number].looks_like_masks:
            owners = namesakes
        paired = set().union(*(names[number] & names[owner] for owner in owners))
        if 2 * len(paired) > len(names[number]):
            masks[number] = owners
    return masks


class _Signs(NamedTuple):
    is_named_for_masks: bool = False
    has_no_captions: bool = False
    looks_like_masks: bool = False


def _mask_signs(source: Pictures, subset: Subset, pictures: Sequence[Picture]) -> _Signs:
    # The subset's own name does not count, since 10_mask may hold photos of a mask.
    is_named = is_named_for_masks(posixpath.dirname(subset.folder))
    has_no_captions = all(picture.caption is None for picture in pictures)
    if not pictures or not (is_named or (has_no_captions and not subset.is_reg)):
        return _Signs()
    looks = all(looks_like_mask(source, picture.image) for picture in pictures[:_FILES_LOOKED_AT])
    return _Signs(is_named, has_no_captions, looks)
