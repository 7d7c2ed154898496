"""Giving a user's own spatial fields the crop that `encode` gives the picture."""

import io

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import TENSOR, parse_field_name
from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.spatial.moving import cropped_map, cropped_tensor, open_map, require_sides
from wdsgen.codecs.spatial.telling import Measured, by_frame_fault, by_key, is_cut, is_own
from wdsgen.codecs.variants import FLIP
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.fields import Input, SampleFields
from wdsgen.runtime.errors import OptionNeededError


def crop_spatial_fields(
    fields: SampleFields,
    item: Input,
    picture: tuple[int, int, int],
    spatial: dict[str, bool],
    options: EncodeOptions,
    limits: Limits,
) -> None:
    """Crop the carried fields that are spatial, and refuse those that only look it.

    Like a loss mask, they are stored unmirrored, and `decode` mirrors them with the latents.

    Args:
        picture: Its width and height, and its frames if it is a video or an animation, or else 0.
    """
    pictures, carried = np.array([picture]), item.carried.fields
    cuts = is_cut(pictures[:, :2], np.array(list(item.crops.values())))
    said = by_key(spatial, fields.names)
    for key, name in fields.names.items():
        if name not in carried or not is_own(name) or said.get(key) is False:
            continue
        is_tensor = parse_field_name(name)[1] is TENSOR
        field = Measured(key, np.array([fields.decoded(key).shape], int) if is_tensor else None, pictures)
        if key not in said and not field.looks_spatial:
            continue
        if field.shapes is not None:
            require_sides(key, field.shapes.shape[1])
        if field.misses_frames([item.frames], options.fps):
            raise OptionNeededError(f"{by_frame_fault(key)}. If it is no such map, pass --spatial {key}=no")
        if key not in said:
            if cuts or (options.flip and key + FLIP not in fields.names):
                raise OptionNeededError(
                    f"{key} looks as if it lies over the picture, and would not follow its "
                    f"{'crop' if cuts else 'flip'}. Pass --spatial {key} to move it with the picture, or "
                    f"--spatial {key}=no to store it as it is (in Python, spatial={{{key!r}: True}} or False)"
                )
            continue
        if cuts and picture[2] and options.keep_images:
            raise OptionNeededError(
                f"{key} cannot fit both the cropped latents and the kept video, which stays whole. "
                "Leave out --keep-images"
            )
        if is_tensor:
            _crop_tensor(fields, item, field, picture[:2])
        elif len(item.crops) > 1:
            raise OptionNeededError(
                f"the picture file {key} can be stored at one resolution only. Give one, or store it as a "
                "tensor"
            )
        else:
            image = cropped_map(open_map(key, fields.raw(key), limits), picture[:2], item.crops[""], View())
            carried[name] = _saved(image, name.rpartition(".")[2].lower())


def _crop_tensor(fields: SampleFields, item: Input, field: Measured, size: tuple[int, int]) -> None:
    key, carried = field.key, item.carried.fields
    for other, name in fields.names.items():
        if other == key or other.startswith(f"{key}@"):  # the variants of an earlier crop go too
            carried.pop(name, None)
    for tag, crop in item.crops.items():
        cropped = cropped_tensor(fields.decoded(key), field.axes, size, crop, View(), field.stride)
        carried[f"{key}{tag}.npy"] = np.ascontiguousarray(cropped)


def _saved(image: Image.Image, suffix: str) -> bytes:
    suffix = suffix.replace("jpeg", "jpg")
    if suffix in images.FORMATS and suffix != "ppm":  # a map may have 16 bits, which our PPM files do not
        return images.encode_image(image, suffix)
    image.save(file := io.BytesIO(), Image.registered_extensions()[f".{suffix}"])
    return file.getvalue()
