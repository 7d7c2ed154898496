"""The fields that some samples of a split may have and others lack."""

from collections.abc import Collection

from wdsgen.codecs.fields import ALIGNED, Field
from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.variants import is_caption_variant
from wdsgen.codecs.video.codec import CLIP_KEYS, PAGES
from wdsgen.codecs.video.controls import control_of, is_control, is_pages


def comes_in_numbers(field: Field, keys: Collection[str]) -> bool:
    """Whether samples may have different numbers of this field: further captions, references, video pages."""
    key = field.key
    return is_pages(key) or is_caption_variant(key) or is_further_reference(key, field.codec, keys)


def targets(keys: Collection[str]) -> set[str]:
    """The picture and video keys among `keys`. Samples that each have one such key can share a split."""
    return {key for key in keys if key in CLIP_KEYS and key != PAGES}


def forms_of(field: Field, keys: Collection[str]) -> set[str]:
    """Among `keys`, those of this aligned field as a picture and as videos. A sample has one of them."""
    name = field.key if field.codec is ALIGNED else control_of(field.key)
    return {key for key in keys if name and (key == name or (is_control(key) and control_of(key) == name))}


def may_be_absent(field: Field, keys: Collection[str]) -> bool:
    """Whether some samples of a split with these batch keys may lack the field, with nothing in its place."""
    if len(forms_of(field, keys)) > 1:
        return True
    return comes_in_numbers(field, keys) or (field.key in targets(keys) and len(targets(keys)) > 1)
