"""The settings from a trainer's config that change one sample."""

from typing import NamedTuple

from wdsgen.runtime.stable import stable_form


@stable_form("Settings", "repeats is_reg class_tokens prefix suffix alpha_mask all_lines has_json")
class SampleSettings(NamedTuple):
    repeats: int
    is_reg: bool | None
    """Whether it is a regularisation image. None in a set that has none."""
    class_tokens: str
    """The caption, if the sample's caption is missing or empty."""
    prefix: str
    suffix: str
    alpha_mask: bool
    all_lines: bool
    """Each line of the caption is an alternative caption."""
    has_json: bool
    """Some sample of the set has alternative captions, so every sample lists its captions."""
    whole_caption: bool = False
    """The caption is not cut into lines, and follows the prefix with no space added."""
    red_mask: bool = False
    """The loss mask is the red channel of the mask file."""
    stretch_mask: bool = False
    """A mask with other proportions than its image is stretched to fit."""
