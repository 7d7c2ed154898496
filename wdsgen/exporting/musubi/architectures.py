"""What musubi-tuner caches for each family. `tools/trainers/musubi.py` checks this against its code."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One of musubi-tuner's kinds of cache."""

    short: str
    """It ends the files' names."""
    name: str
    """It goes into the files' metadata."""
    script: str
    """The training script, with the flag that selects this cache."""
    text: str
    """The text's key without its dtype. Text under a key that starts with varlen_ has no padding."""
    pooled: str | None = None
    text_length: int | None = None
    """The one length that the text may have, since the denoiser attends to its padding."""
    longest_text: int | None = None
    masked_length: int | None = None
    """The text is padded to this length, and has a mask."""
    text_layers: int | None = None
    """The text is [tokens, layers, width], and the usual checkpoint has this many layers."""
    shown_side: int | None = None
    """The text encoder sees each control at the area of a square of this side."""
    stride: int = 8
    is_normalised: bool = True
    """Otherwise the cache has raw latents, and the trainer normalises them with constants of its own."""
    is_sampled: bool = False
    """The cache has one draw from the VAE's posterior, and not its mean."""
    has_frame_axis: bool = True
    names_frames: bool = True
    """The latents' keys have the number of frames before the height and the width."""
    controls: Literal["none", "one", "numbered"] = "none"
    needs_control: bool = False
    aligns_control: bool = False
    """The control is joined to the latents along the channels, so it must have their shape."""


_WAN = Architecture(
    short="wan",
    name="wan",
    script="wan_train_network.py --task TASK",
    text="varlen_t5",
    longest_text=512,
    controls="one",
    aligns_control=True,
)
_FLUX2 = Architecture(
    short="f2d",
    name="flux_2_dev",
    script="flux_2_train_network.py --model_version dev",
    text="ctx_vec",
    text_length=512,
    stride=16,
    has_frame_axis=False,
    names_frames=False,
    controls="numbered",
)
_QWEN = Architecture(
    short="qi", name="qwen_image", script="qwen_image_train_network.py", text="varlen_vl_embed"
)
_QWEN_EDIT = replace(_QWEN, short="qie", shown_side=384, controls="numbered", needs_control=True)

KLEIN_9B_WIDTH = 3 * 4096
KLEIN_9B = replace(
    _FLUX2,
    short="f2k9b",
    name="flux_2_klein_9b",
    script="flux_2_train_network.py --model_version klein-base-9b",
)

BY_FAMILY = {
    "Wan": _WAN,
    "Wan image-to-video": _WAN,
    "HunyuanVideo": Architecture(
        short="hv",
        name="hunyuan_video",
        script="hv_train_network.py",
        text="llm",
        pooled="clipL",
        masked_length=256,
        longest_text=256,
        is_normalised=False,
        is_sampled=True,
    ),
    "FLUX.1 Kontext": Architecture(
        short="fk",
        name="flux_kontext",
        script="flux_kontext_train_network.py",
        text="t5_vec",
        pooled="clip_l_pooler",
        text_length=512,
        is_sampled=True,
        has_frame_axis=False,
        controls="one",
        needs_control=True,
    ),
    "FLUX.2": _FLUX2,
    "FLUX.2 klein": replace(
        _FLUX2,
        short="f2k4b",
        name="flux_2_klein_4b",
        script="flux_2_train_network.py --model_version klein-base-4b",
    ),
    "Qwen-Image": _QWEN,
    "Qwen-Image-Edit": replace(_QWEN_EDIT, script=f"{_QWEN.script} --model_version edit"),
    "Qwen-Image-Edit-Plus": replace(_QWEN_EDIT, script=f"{_QWEN.script} --model_version edit-2509"),
    "Z-Image": Architecture(
        short="zi",
        name="z_image",
        script="zimage_train_network.py",
        text="varlen_llm_embed",
        is_normalised=False,
        has_frame_axis=False,
    ),
    "Krea 2": Architecture(
        short="kr2",
        name="krea2",
        script="krea2_train_network.py",
        text="varlen_krea2_vl_embed",
        text_layers=12,
    ),
    "Ideogram 4": Architecture(
        short="i4",
        name="ideogram4",
        script="ideogram4_train_network.py",
        text="varlen_i4_llm_features",
        stride=16,
        is_normalised=False,
        has_frame_axis=False,
    ),
}
"""By the name of the family that a set records."""
