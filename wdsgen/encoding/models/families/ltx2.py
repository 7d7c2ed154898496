"""LTX-2 and its later versions, which make a clip together with its sound."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from wdsgen.encoding.models.families.family import Audio, AudioLayout, Clip, Family
from wdsgen.encoding.models.pretrained import library
from wdsgen.encoding.models.vae import scaling

if TYPE_CHECKING:  # the command line lists the families without torch
    from torch import Tensor

_FFT = 1024
_LOG_FLOOR = 1e-5
_AUDIO_STRIDE = 4
"""How many times the audio VAE shrinks a spectrogram, in time and in frequency."""


class _Projected(Exception):
    """Ends the connectors' forward pass before their transformers."""


def _projected_text(pipeline: Any, output: dict[str, Any]) -> dict[str, Any]:
    """Gemma's states as the connectors project them. Separate video and audio projections are joined.

    Before this point a token has 49 states, and after it every caption has 1024 rows that are all in use.
    """
    import torch

    connectors, found = pipeline.connectors, []
    is_separate = connectors.config.get("per_modality_projections")
    names = ("video_text_proj_in", "audio_text_proj_in") if is_separate else ("text_proj_in",)

    def keep(_layer: Any, _inputs: Any, projection: "Tensor") -> None:
        found.append(projection)
        if len(found) == len(names):
            raise _Projected

    is_used = output["mask"].any(dim=0)
    states, mask = output["text"][:, is_used], output["mask"][:, is_used]
    device = library("diffusers.utils.torch_utils").get_module_execution_device(connectors)
    with ExitStack() as hooks, suppress(_Projected):
        for name in names:
            hooks.enter_context(getattr(connectors, name).register_forward_hook(keep))
        connectors(states.to(device, connectors.dtype), mask.to(device), padding_side="left")
    return {"text": torch.cat(found, dim=2), "mask": mask.to(device)}


def log_mel(waves: "Tensor", config: Mapping[str, Any]) -> "Tensor":
    """From sound [B,2,N] to the audio VAE's input [B,2,frames,bins]. diffusers has only the way back."""
    import torch

    rate = config["sample_rate"]
    filters = library("transformers.audio_utils").mel_filter_bank(
        _FFT // 2 + 1, config["mel_bins"], 0, rate / 2, rate, norm="slaney", mel_scale="slaney"
    )
    # The edges are mirrored, which takes more sound than one frame of a fast clip has.
    channels = torch.nn.functional.pad(waves.flatten(0, 1), (0, max(_FFT // 2 + 1 - waves.shape[2], 0)))
    window = torch.hann_window(_FFT, device=waves.device)
    spectrum = torch.stft(channels, _FFT, config["mel_hop_length"], window=window, return_complex=True).abs()
    mel = spectrum.mT @ spectrum.new_tensor(filters)
    return mel.clamp(min=_LOG_FLOOR).log().unflatten(0, waves.shape[:2])


def _audio_layout(config: Mapping[str, Any]) -> AudioLayout:
    values = config["latent_channels"] * config["mel_bins"] // _AUDIO_STRIDE
    return AudioLayout(config["sample_rate"], config["mel_hop_length"] * _AUDIO_STRIDE, values)


def _audio_tokens(vae: Any, waves: "Tensor", steps: int) -> "Tensor":
    mean = vae.encode(log_mel(waves, vae.config).to(vae.dtype))[0].mode()
    tokens = mean[:, :, :steps].transpose(1, 2).flatten(2).float()
    return (tokens - vae.latents_mean.to(tokens)) / vae.latents_std.to(tokens)


LTX2 = Family(
    name="LTX-2",
    repository="Lightricks/LTX-2",
    pipeline="LTX2Pipeline",
    twins=(
        "LTX2ImageToVideoPipeline",
        "LTX2ConditionPipeline",
        "LTX2ModularPipeline",
        "LTX25ModularPipeline",
    ),
    outputs=("text", "mask", "null_text", "null_mask"),
    finish_text=_projected_text,
    normalise=scaling.stored_statistics,
    encoders=("connectors", "text_encoder"),
    other_tokenizers=("tokenizer",),
    has_named_tokenizers=False,
    ignores_padding=True,
    pads_to_length=True,
    clip=Clip((768, 512), 121, 24),
    audio=Audio(_audio_layout, _audio_tokens),
    takes_frame_rate=True,
    patch=1,
)
