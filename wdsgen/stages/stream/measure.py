"""Measuring a raw sample, to learn what a Loader would read from the index."""

import math

from wdsgen.codecs.fields import REFERENCE, TENSOR, decode_value, parse_field_name
from wdsgen.codecs.image.further import reference_size
from wdsgen.codecs.image.images import measure_image
from wdsgen.codecs.tensor.codec import latent_size
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.codec import PAGES, VIDEO_KEYS, video_of
from wdsgen.codecs.video.facts import VideoFacts, clip_lengths
from wdsgen.codecs.video.spans import SPAN, read_span
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.buckets import BucketKey, is_latents, shaping_keys
from wdsgen.stages.samples import RawSample, member_names, sample_error, sample_facts


def bucket_of(sample: RawSample, crop: Size | None, decoding: DecodeOptions | None) -> BucketKey:
    """The sample's bucket. Its `clip` is 0 for a video that is too short for any clip."""
    names = member_names(sample)
    tensors = [key for key, name in names.items() if parse_field_name(name)[1] is TENSOR]
    references = sorted(key for key, name in names.items() if parse_field_name(name)[1] is REFERENCE)

    def is_wanted(key: str) -> bool:
        return decoding.wants_field(names[key]) if decoding else is_latents(key)

    def shape_of(key: str) -> tuple[int, ...]:
        return decode_value(names[key], sample[names[key]]).shape

    target = crop or (decoding.size if decoding else None)
    grid = clip = None
    try:
        shaping = [
            key for key in shaping_keys(tensors) if not (decoding and decoding.refits(key, bool(target)))
        ]
        shapes = {key: shape_of(key) for key in shaping if is_wanted(key)}
        is_padded = decoding and decoding.text_length
        if sample_facts(sample).repeats_padding and "text" in tensors and is_wanted("text") and not is_padded:
            shapes["text"] = shape_of("text")
        if "latents" in tensors:
            grid = latent_size(shapes.get("latents") or shape_of("latents"))
        for key in filter(is_wanted, references):
            width, height = measure_image(sample[names[key]])
            if target:
                width, height = reference_size((width, height), math.prod(target))
            shapes[key] = (height, width)
        if decoding and decoding.frames and decoding.wants("video"):
            clip = _clip_length(sample, decoding)
    except WdsgenError as error:
        raise sample_error(sample, error) from None
    return BucketKey(crop, grid, tuple(shapes.items()), clip)


def image_size(sample: RawSample) -> Size:
    """The width and height of the sample's picture or video."""
    try:
        for name, value in sample.items():
            if parse_field_name(name)[0] == "image":
                return measure_image(decode_value(name, value))
        if video := video_facts(sample):
            return video.size
    except WdsgenError as error:
        raise sample_error(sample, error) from None
    raise sample_error(sample, "it has no image, which aspect buckets need. Leave out aspect=")


def packed_shapes(
    sample: RawSample, decoding: DecodeOptions | None, *, with_text: bool
) -> dict[str, tuple[int, ...]]:
    """By batch key, the shapes of the latents that will be decoded, and of the sample's longest text."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, value in sample.items():
        key, codec = parse_field_name(name)
        if codec is not TENSOR:
            continue
        if with_text and split_tags(key)[0] == "text":
            shapes["text"] = max(shapes.get("text", ()), decode_value(name, value).shape)
        elif is_latents(key) and (decoding is None or decoding.wants_field(name)):
            shapes[key] = decode_value(name, value).shape
    return shapes


def _clip_length(sample: RawSample, decoding: DecodeOptions) -> int:
    video = video_facts(sample)
    if video is None:
        return 1  # a picture is a clip of one frame
    return int(clip_lengths(video.frames, video.duration, decoding.frames, decoding.fps))


def video_facts(sample: RawSample) -> VideoFacts | None:
    if SPAN in sample:
        return read_span(sample[SPAN])[1]
    keys = VIDEO_KEYS.intersection(sample)
    return video_of(sample[min(keys)], sample.get(PAGES)).facts if keys else None
