"""What `decode` refuses and warns of, whether a Loader's sets or a raw sample tell what is stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from wdsgen.codecs.fields import decode_value
from wdsgen.codecs.spatial.telling import Spatial
from wdsgen.codecs.variants import FLIP
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.codecs.video.sound import SOUND_KEYS
from wdsgen.read.collate import DecodeOptions
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.buckets import is_latents
from wdsgen.stages.samples import RawSample, member_names

_LOWEST_RATE, _HIGHEST_RATE = 1000, 384000
_IN_EVERY_BATCH = {"__key__", "valid", "group"}
_CACHED = ("latents", "teacher")
"""The batch keys that a model computed from the picture."""


class Decoded(NamedTuple):
    """How the decoded fields are stored."""

    keys: Collection[str]
    """The batch keys."""
    mirrored: list[str]
    """The batch keys that have a mirrored variant."""
    encoded_sizes: set[Size]
    """The sizes that the latents were encoded at, as far as they are recorded."""

    @classmethod
    def of_sets(cls, tables: Sequence[Table], keys: Collection[str]) -> "Decoded":
        mirrored = []
        for key in keys:
            holders = [table for table in tables if key in table.schema.fields]
            if holders and all(key + FLIP in table.schema.member_names for table in holders):
                mirrored.append(key)
        sizes = (size for table in tables for size in table.manifest.models.get("vae", {}).get("sizes", ()))
        return cls(keys, mirrored, {(width, height) for width, height in sizes})

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any], sample: RawSample) -> "Decoded":
        """`sample` is one of the batch's raw samples."""
        names, sizes = member_names(sample), set()
        if names.get("target_size") == "target_size.npy":
            sides = decode_value("target_size.npy", sample["target_size.npy"])
            sizes = {(int(sides[1]), int(sides[0]))} if sides.shape == (2,) else set()
        return cls(list(batch), [key for key in batch if key + FLIP in names], sizes)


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


def check_alignment(decoded: Decoded, augmentation: Augmentation, spatial: Spatial) -> None:
    """Refuse a random change that the cached latents or features cannot follow."""
    unmoved = _without_a_variant(decoded, augmentation)
    if any(key in _CACHED for key in unmoved):
        raise WdsgenError(
            "A random crop or flip would put images and loss masks out of line with the stored latents. "
            "Leave out the crop and the flip, or leave the latents out of decode's fields. "
            "For flips, `wdsgen encode --flip` stores the mirrored latents too."
        )
    if further := [key for key in unmoved if is_latents(key) and spatial.get(key) is not False]:
        raise WdsgenError(
            f"A random crop or flip would put the picture out of line with {further[0]}. Leave out the crop "
            f"and the flip or, if those latents do not lie over the picture, "
            f"pass spatial={{{further[0]!r}: False}}."
        )
    if augmentation.random_start and "latents" in decoded.keys:
        raise WdsgenError('Stored latents were encoded from a fixed clip. Leave out clip="random".')


def check_size(decoded: Decoded, size: Size | None) -> str | None:
    """Refuse a size that the batches' latents do not have. Returns a warning if it merely has no use."""
    keys = set(decoded.keys)
    crops_a_mask = "loss_mask" in keys and keys.isdisjoint(_CACHED)
    if not size or "image" in keys or "video" in keys or crops_a_mask:
        return None
    fixed = "Cached latents keep the size that they were encoded at"
    if "latents" in keys and decoded.encoded_sizes:
        if others := sorted(decoded.encoded_sizes - {size}):
            raise WdsgenError(
                f"decode cannot give the size {size[0]}×{size[1]}. {fixed}, such as "
                f"{others[0][0]}×{others[0][1]}. Leave out size, or see `wdsgen encode --resolutions`."
            )
        return None
    cure = "For clips of videos, pass frames= too" if VIDEO_KEYS & keys else fixed
    return f"decode(size=...) does nothing here, as it crops pictures and the batches have none. {cure}."


def _without_a_variant(decoded: Decoded, augmentation: Augmentation) -> list[str]:
    """The batch keys for which no stored variant matches the random crop or flip."""
    if augmentation.random_crop:
        return list(decoded.keys)
    if augmentation.flip:
        return [key for key in decoded.keys if key not in decoded.mirrored]
    return []
