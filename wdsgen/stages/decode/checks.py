"""What `decode` refuses and warns of, whether a Loader's sets or a raw sample tell what is stored."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import TENSOR, parse_field_name
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.variants import FLIP
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.codecs.video.sound import SOUND_KEYS
from wdsgen.read.collate import DecodeOptions
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError

_LOWEST_RATE, _HIGHEST_RATE = 1000, 384000
_IN_EVERY_BATCH = {"__key__", "valid", "group"}
_CACHED = ("latents", "teacher")
"""The batch keys that a model computed from the picture."""


class Decoded(NamedTuple):
    """How the decoded fields are stored."""

    dimensions: dict[str, int]
    """For each batch key, the number of dimensions of its stored tensor, or 0 if it is not a tensor."""
    mirrored: list[str]
    """The batch keys that have a mirrored variant."""

    @classmethod
    def of_sets(cls, tables: Sequence[Table], keys: Collection[str]) -> "Decoded":
        stored = {
            key: len(field.shape or ()) for table in tables for key, field in table.schema.fields.items()
        }
        mirrored = []
        for key in keys:
            holders = [table for table in tables if key in table.schema.fields]
            if holders and all(key + FLIP in table.schema.member_names for table in holders):
                mirrored.append(key)
        return cls({key: stored.get(key, 0) for key in keys}, mirrored)

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any], names: Mapping[str, str]) -> "Decoded":
        """`names` has the member names of one of the batch's raw samples, by batch key."""
        dimensions = dict.fromkeys(batch, 0)
        for key in batch:
            if key in names and parse_field_name(names[key])[1] is TENSOR:
                dimensions[key] = np.ndim(batch[key][0])
        return cls(dimensions, [key for key in batch if key + FLIP in names])


class Augmentation(NamedTuple):
    """The random changes that `decode` makes to pictures and clips."""

    random_crop: bool
    flip: bool
    random_start: bool


def check_fields(named: frozenset[str], present: Collection[str]) -> None:
    """Refuse batch keys that the user has named and the samples lack."""
    if absent := sorted(named - _IN_EVERY_BATCH - set(present)):
        found = ", ".join(sorted(set(present) - _IN_EVERY_BATCH - {"rows"}))
        cure = " For clips, pass frames=." if "video" in absent else ""
        if set(absent) & set(SOUND_KEYS):
            cure += " For the clips' sound, pass its sample rate, as in audio=16000."
        raise WdsgenError(
            f"decode was asked for {', '.join(absent)}, and the samples have only {found}.{cure}"
        )


def check_audio(options: DecodeOptions) -> None:
    """Refuse options with which the clips' sound cannot be decoded."""
    if not _LOWEST_RATE <= (options.audio or 0) <= _HIGHEST_RATE:
        raise WdsgenError(
            f"audio is the sound's sample rate, from {_LOWEST_RATE} to {_HIGHEST_RATE}, as in audio=16000, "
            f"and not {options.audio}."
        )
    if not options.frames:
        raise WdsgenError(
            "audio is the sound of clips, so give their length and rate too: frames=17, fps=16."
        )
    if not options.fps:
        raise WdsgenError(
            "At each video's own frame rate, the sounds of a batch would differ in length. "
            "With audio, give fps too, as in fps=24."
        )


def check_sound_keys(options: DecodeOptions, keys: Collection[str]) -> None:
    """Refuse `audio` for samples whose fields give these batch keys, if they have no clips or its names."""
    if not options.audio:
        return
    if "video" not in keys:
        raise WdsgenError("audio is the sound of video files, and the samples have none. Leave it out.")
    if taken := [key for key in SOUND_KEYS if key in keys]:
        raise WdsgenError(
            f"The samples have a field {taken[0]}, which the clips' sound would replace. "
            "Leave out audio, or list the other fields in decode's fields."
        )


def check_alignment(decoded: Decoded, augmentation: Augmentation) -> None:
    """Refuse a random change that the cached latents or features cannot follow."""
    if any(key in _CACHED for key in _without_a_variant(decoded, augmentation)):
        raise WdsgenError(
            "A random crop or flip would put images and loss masks out of line with the stored latents. "
            "Leave out the crop and the flip, or leave the latents out of decode's fields. "
            "For flips, `wdsgen encode --flip` stores the mirrored latents too."
        )
    if augmentation.random_start and "latents" in decoded.dimensions:
        raise WdsgenError('Stored latents were encoded from a fixed clip. Leave out clip="random".')


def picture_warnings(decoded: Decoded, augmentation: Augmentation, *, has_size: bool) -> Iterator[str]:
    """Messages about fields that a crop, a flip or a size seems meant for, and does not change."""
    keys = decoded.dimensions.keys()
    unmoved = _without_a_variant(decoded, augmentation)
    if spatial := sorted(key for key in unmoved if _looks_spatial(key, decoded.dimensions[key])):
        yield (
            f"A random crop or flip does not move {', '.join(spatial)}, so that data no longer lines up with "
            "the picture. Store it as a further image (`convert --images`, or a Writer's images=), or leave "
            "it out of decode's fields."
        )
    crops_a_mask = "loss_mask" in keys and keys.isdisjoint(_CACHED)
    if has_size and not ("image" in keys or "video" in keys or crops_a_mask):
        if VIDEO_KEYS & keys:
            cure = "For clips of videos, pass frames= too."
        else:
            cure = (
                "Cached latents keep the size that they were encoded at: see `wdsgen encode --resolutions`."
            )
        yield f"decode(size=...) does nothing here, as it crops pictures and the batches have none. {cure}"


def _without_a_variant(decoded: Decoded, augmentation: Augmentation) -> list[str]:
    """The batch keys for which no stored variant matches the random crop or flip."""
    if augmentation.random_crop:
        return list(decoded.dimensions)
    if augmentation.flip:
        return [key for key in decoded.dimensions if key not in decoded.mirrored]
    return []


def _looks_spatial(key: str, dimensions: int) -> bool:
    """Whether a field that no codec can crop is a picture, or a tensor that seems to have sides."""
    words = set(re.split(r"[_.]", key))
    is_text = key in ("mask", "null_mask") or "text" in words or "pooled" in words
    is_picture = "." in key and key.rpartition(".")[2] in (*SUFFIXES, "tif", "tiff")
    return is_picture or (dimensions >= 2 and not is_text)
