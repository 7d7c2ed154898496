"""MiniMax-H3, which makes a clip together with its sound."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from wdsgen.encoding.models.families.family import Audio, AudioLayout, Clip, Family
from wdsgen.encoding.models.vae import scaling

if TYPE_CHECKING:  # the command line lists the families without torch
    from torch import Tensor


def _audio_layout(config: Mapping[str, Any]) -> AudioLayout:
    return AudioLayout(
        config["sampling_rate"], math.prod(config["encoder_rates"]), 2 * config["latent_channels"]
    )


def _audio_tokens(vae: Any, waves: "Tensor", steps: int) -> "Tensor":
    """The VAE is mono. The transformer takes all steps of the left channel, and then those of the right."""
    mean = vae.encode(waves.flatten(0, 1)[:, None])[0].mode()
    tokens = mean[:, :, :steps].mT.reshape(len(waves), 2 * steps, -1).float()
    shift, std = vae.config.latents_mean or 0, vae.config.latents_std or 1
    return (tokens - tokens.new_tensor(shift)) / tokens.new_tensor(std)


MINIMAX_H3 = Family(
    name="MiniMax-H3",
    repository="MiniMaxAI/MiniMax-H3",
    last_layer=50,
    pipeline="MiniMaxH3ModularPipeline",
    block_outputs={"text": "prompt_embeds"},  # `text_token_tags` is 1 for every token of a caption
    takes_one_caption=True,
    empty_caption=" ",
    normalise=scaling.channel_statistics,
    other_tokenizers=("processor",),
    ignores_padding=True,
    clip=Clip((1344, 768), 124, 24),
    audio=Audio(_audio_layout, _audio_tokens),
)
