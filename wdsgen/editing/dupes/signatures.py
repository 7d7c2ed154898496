"""What `dupes` compares of a sample: hashes of its bytes, and of how its pictures look."""

from collections.abc import Collection, Iterable
from functools import reduce
from operator import xor
from typing import NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import ALIGNED, CONTROL, REFERENCE
from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.optional import targets
from wdsgen.codecs.video import container
from wdsgen.codecs.video.clips import read_clip
from wdsgen.codecs.video.codec import is_video_key, video_of
from wdsgen.codecs.video.controls import holds_video
from wdsgen.codecs.video.facts import VideoFacts
from wdsgen.conversion.hashes import value_hash
from wdsgen.editing.dupes.near_hashes import distances
from wdsgen.editing.pairs import other_halves
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

_SIDE, _THUMB = 32, 4
_COSINES = np.cos(np.pi * np.outer(np.arange(1, 9), np.arange(_SIDE) + 0.5) / _SIDE)
_NOISE = 8.0
"""A wave weaker than this is as good as none, or the hash of a flat picture would be that of its noise."""
_MOST_COLOUR_CHANGE = 8
_MOST_RATIO_CHANGE = 0.05
_MOMENTS = (0.5, 0.15, 0.85)
"""Where a video is looked at. Its very start and end are often black."""
_COLOURS = ("u1", 3 * _THUMB**2)

SIGNATURE = np.dtype(
    [
        *(("exact", "u8"), ("near", "u8"), ("size", "i4", 2), ("colours", *_COLOURS), ("duration", "f4")),
        *(("others", "u2"), ("others_near", "u8"), ("others_colours", *_COLOURS)),
    ]
)
"""The fields named "others" describe further images, a video's other moments, and the loser of a pair."""


class File(NamedTuple):
    key: str
    data: bytes


class _Look(NamedTuple):
    bits: np.uint64
    size: Size
    colours: np.ndarray
    duration: float = 0


def keys_to_read(table: Table, compared: str) -> list[str]:
    """The batch keys to compare: the sample's picture or latents, and then its further images or latents."""
    fields = table.schema.fields
    if compared == "image":
        further = (key for key, field in fields.items() if field.codec in (ALIGNED, CONTROL, REFERENCE))
        return [*sorted(targets(fields)), *sorted(further)]
    return [compared, *sorted(key for key in fields if compared == "latents" and key.endswith("_latents"))]


def files_of(table: Table, rows: np.ndarray, keys: Collection[str]) -> list[tuple[str, list[File]]]:
    """Each row's key, and those of these fields that it has. A pair's winner has the loser's too."""
    losers = other_halves(table, rows)
    wanted = np.union1d(rows, losers[losers >= 0])
    samples = dict(zip(wanted.tolist(), table.reader.read_raw(wanted, keys, sparing=True), strict=True))
    names = {key: table.schema.member_names[key] for key in keys}

    def files(row: int) -> list[File]:
        sample = samples.get(row, {})
        return [File(key, sample[name]) for key, name in names.items() if len(sample.get(name, b""))]

    pairs = zip(rows.tolist(), losers.tolist(), strict=True)
    return [(samples[row]["__key__"], files(row) + files(loser)) for row, loser in pairs]


def signature(key: str, files: list[File], by_look: bool) -> tuple[object, ...]:
    exact = value_hash("", [file.data for file in files] or key)
    if not by_look or not files or (is_video_key(files[0].key) and not container.has_av()):
        return exact, exact, (1, 1), 0, 0, 0, 0, 0
    first, *others = (look for file in files for look in _looks(key, file))
    near = reduce(xor, (look.bits for look in others), np.uint64(0))
    colours = np.mean([look.colours for look in others], axis=0) if others else 0
    return exact, *first, len(others), near, colours


def are_alike(signatures: np.ndarray, distance: int) -> np.ndarray:
    """For each signature, whether its sample is a copy of the first signature's sample."""
    ratios = np.log(signatures["size"][:, 0] / signatures["size"][:, 1])
    is_alike = distances(signatures["near"], signatures["near"][0]) <= distance
    is_alike &= distances(signatures["others_near"], signatures["others_near"][0]) <= 2 * distance
    is_alike &= signatures["others"] == signatures["others"][0]
    is_alike &= np.abs(ratios - ratios[0]) <= _MOST_RATIO_CHANGE
    is_alike &= (
        np.abs(signatures["duration"] - signatures["duration"][0])
        <= _MOST_RATIO_CHANGE * signatures["duration"][0]
    )
    for name in ("colours", "others_colours"):
        is_alike &= (
            np.abs(signatures[name].astype(int) - signatures[name][0]).mean(axis=1) <= _MOST_COLOUR_CHANGE
        )
    return is_alike


def frames_at(data: bytes, moments: Iterable[float], side: int) -> tuple[VideoFacts, list[Image.Image]]:
    """A video's frames at these shares of its length, shrunk to fit a square."""
    video = video_of(data)
    facts = video.facts
    size = images.shrunk_size(facts.size, side)
    found = (read_clip(video, 1, None, size, View(start=start)) for start in moments)
    return facts, [Image.fromarray(clip[:, 0].transpose(1, 2, 0)) for clip in found]


def _looks(key: str, file: File) -> list[_Look]:
    if holds_video(file.key):
        try:
            facts, frames = frames_at(file.data, _MOMENTS, 4 * _SIDE)
        except WdsgenError as error:
            raise WdsgenError(f"Sample {key!r}: {error}. Take it out with `wdsgen remove`.") from None
        return [_look(frame, facts.size)._replace(duration=facts.duration) for frame in frames]
    with images.reading_image(f"The picture of {key!r}"):
        image = images.open_image(file.data)
        turn = images.orientation(image)
        size = images.upright_size(image.size, turn)
        image.draft(None, (4 * _SIDE, 4 * _SIDE))
        return [_look(images.normalised(image, turn), size)]


def _look(image: Image.Image, size: Size) -> _Look:
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("RGB")
    # The usual perceptual hash: which of the 8×8 slowest waves of brightness are above their median.
    waves = _COSINES @ np.asarray(small.convert("L"), np.float64) @ _COSINES.T
    bits = np.packbits(waves > np.median(waves) + _NOISE).view(np.uint64)[0]
    return _Look(bits, size, np.asarray(small.reduce(_SIDE // _THUMB)).ravel())
